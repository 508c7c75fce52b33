apiVersion: v1
kind: ConfigMap
data:
  start.sh: {{ .Files.Get "start.sh" | include "ft.file" }}
  {{- with .Values.workload_launcher }}
  launch-workload.sh: {{ include "ft.file" . }}
  {{- end }}
{{- with .Values.workload_files }}
binaryData:
  files.tar.gz: {{ quote . }}
{{- end }}
metadata:
  name: {{ .Release.Name }}-launcher
  labels: {{- include "ft.labels" . | nindent 4 }}
{{- with .Values.workload_config }}
---
apiVersion: v1
kind: ConfigMap
data:
  {{ quote $.Values.workload.configFile }}: {{ include "ft.file" . }}
metadata:
  name: {{ $.Release.Name }}-config
  labels: {{- include "ft.labels" $ | nindent 4 }}
{{- end }}
