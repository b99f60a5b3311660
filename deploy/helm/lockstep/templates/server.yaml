{{- $pod := mergeOverwrite (deepCopy .Values.defaults) (deepCopy .Values.server) }}
{{- $this := dict "root" . "component" "server" "pod" $pod "spec" (dict "terminationGracePeriodSeconds" 45) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "lockstep.name" . }}-server
  labels:
    {{- include "lockstep.labels" $this | nindent 4 }}
spec:
  replicas: {{ ternary 0 $pod.replicas .Values.stopped }}
  selector:
    matchLabels:
      {{- include "lockstep.selector" $this | nindent 6 }}
  template:
    {{- include "lockstep.pod" $this | nindent 4 }}
          command: [lockstep, serve, --host, 0.0.0.0, --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          {{- /* Not /readyz: a restart does not bring the database back. */}}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 10
          {{- /* Requests still arrive for a moment after a pod has left its Service. */}}
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "lockstep.name" . }}
  labels:
    {{- include "lockstep.labels" $this | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "lockstep.selector" $this | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
