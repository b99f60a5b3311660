"""What Lockstep's parts say to each other: cases, runs, results and backends, as Pydantic models."""
