{{- if .Values.cluster.name }}
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ .Release.Name }}-config, namespace: {{ .Release.Namespace }}}
data:
  config.yaml: {{ toJson .Values.cluster.config | quote }}
{{- range $role := ternary (list "watch" "actuate") (list "watch") .Values.actuate.enabled }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  namespace: {{ $.Release.Namespace }}
  annotations: {{ toJson (default dict (index $.Values $role).serviceAccountAnnotations) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $.Release.Name }}-{{ $role }}, namespace: {{ $.Release.Namespace }}}
spec:
  replicas: {{ ternary (dig "replicas" 2 $.Values.actuate) 1 (eq $role "actuate") }}
  # An actuator of 0.1.0 takes no Lease, so it must be gone before its successors start.
  # A new watcher takes over from the old one when its listing is whole.
  strategy: {type: {{ ternary "Recreate" "RollingUpdate" (eq $role "actuate") }}}
  {{- include "fleetscale.pods" (dict "root" $ "role" $role) | nindent 2 }}
{{- end }}
{{- end }}
