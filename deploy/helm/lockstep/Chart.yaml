apiVersion: v2
name: lockstep
description: Run one XLA program on many backends, and learn where they disagree.
type: application
version: 0.1.0
appVersion: 0.1.0
