{{- $signing := include "fleetscale.signing" . | fromJson }}
{{- if and .Values.cluster.name $signing.enabled (not $signing.secretName) }}
{{- $name := printf "%s-signing" .Release.Name }}
{{- $made := dig "data" "key" "" (lookup "v1" "Secret" .Release.Namespace $name) }}
# The hub pins this key, so another would lock the cluster out. It outlives an uninstall, and the API server
# refuses to change it: `helm template` cannot look it up, and renders a new one each time.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  annotations: {helm.sh/resource-policy: keep}
immutable: true
data:
  key: {{ default (randAlphaNum 48 | b64enc) $made | quote }}
{{- end }}
