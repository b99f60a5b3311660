{{- if not .Values.stopped }}
{{- $pod := mergeOverwrite (deepCopy .Values.defaults) (deepCopy .Values.migration) }}
{{- $this := dict "root" . "component" "migration" "pod" $pod "spec" (dict "restartPolicy" "Never") }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "lockstep.name" . }}-migration
  labels:
    {{- include "lockstep.labels" $this | nindent 4 }}
  annotations:
    {{- /* The server and the workers refuse to start on a database of another version. */}}
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    {{- include "lockstep.pod" $this | nindent 4 }}
          command: [lockstep, migrate]
{{- end }}
