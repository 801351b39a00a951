{{- if .Values.hub.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ .Release.Name }}-agents, namespace: {{ .Release.Namespace }}}
spec:
  replicas: {{ .Values.agents.replicas }}
  {{- include "fleetscale.pods" (dict "root" . "role" "agents") | nindent 2 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: {{ .Release.Name }}-audit, namespace: {{ .Release.Namespace }}}
spec:
  serviceName: {{ .Release.Name }}-audit
  replicas: {{ dig "replicas" 2 .Values.audit }}
  {{- include "fleetscale.pods" (dict "root" . "role" "audit") | nindent 2 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.audit.storage }}}}
        {{- with .Values.audit.storageClassName }}
        storageClassName: {{ . | quote }}
        {{- end }}
{{- if .Values.audit.tokenSecret }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ .Release.Name }}-audit, namespace: {{ .Release.Namespace }}}
spec:
  sessionAffinity: ClientIP
  selector: {{- include "fleetscale.selector" (dict "root" . "role" "audit") | nindent 4 }}
  ports:
    - {name: dashboard, port: 8470}
{{- end }}
{{- end }}
