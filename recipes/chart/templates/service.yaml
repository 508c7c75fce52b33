# Gives each pod its name in DNS.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ft.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    jobset.sigs.k8s.io/jobset-name: {{ .Release.Name | quote }}
