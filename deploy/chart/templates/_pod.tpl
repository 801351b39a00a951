{{- define "fleetscale.selector" -}}
app.kubernetes.io/name: fleetscale
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{/* With --reuse-values, keys that are newer than the installed release are missing. */}}
{{- define "fleetscale.signing" -}}
{{ mergeOverwrite (dict "enabled" true "secretName" "") (default dict .Values.signing) | toJson }}
{{- end }}

{{/* The selector and pod template of one role. Takes root and role. */}}
{{- define "fleetscale.pods" -}}
{{- $values := .root.Values }}
{{- $own := index $values .role }}
{{- $signing := include "fleetscale.signing" .root | fromJson }}
{{- $inCluster := has .role (list "watch" "actuate") -}}
selector:
  matchLabels: {{- include "fleetscale.selector" . | nindent 4 }}
template:
  metadata:
    labels: {{- include "fleetscale.selector" . | nindent 6 }}
    annotations:
      prometheus.io/scrape: "true"
      prometheus.io/port: "9470"
  spec:
    {{- if $inCluster }}
    serviceAccountName: {{ .root.Release.Name }}-{{ .role }}
    {{- else if $own.serviceAccountName }}
    serviceAccountName: {{ $own.serviceAccountName | quote }}
    {{- else }}
    automountServiceAccountToken: false
    {{- end }}
    # Otherwise a Service named fleetscale-* would set FLEETSCALE_* variables.
    enableServiceLinks: false
    priorityClassName: {{ $values.priorityClassName | quote }}
    nodeSelector: {{ toJson $values.nodeSelector }}
    tolerations: {{ toJson $values.tolerations }}
    affinity:
      podAntiAffinity:
        preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "fleetscale.selector" . | nindent 18 }}
    imagePullSecrets: {{ toJson $values.image.pullSecrets }}
    securityContext:
      runAsNonRoot: true
      {{- if not (or $values.openshift (.root.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
      runAsUser: 65532
      fsGroup: 65532
      {{- end }}
      seccompProfile: {type: RuntimeDefault}
    containers:
      - name: {{ .role }}
        image: {{ printf "%s:%s" $values.image.repository (toString (default .root.Chart.AppVersion $values.image.tag)) | quote }}
        args:
          - {{ .role }}
          - --metrics=0.0.0.0:9470
          - --log-format=json
          - {{ printf "--kafka=%s" (required "set kafka.servers" $values.kafka.servers) | quote }}
          - {{ printf "--topic-prefix=%s" $values.kafka.topicPrefix | quote }}
          {{- if $inCluster }}
          - {{ printf "--cluster=%s" (toString $values.cluster.name) | quote }}
          - --config=/etc/fleetscale/config/config.yaml
          {{- if $signing.enabled }}
          - --signing-key-file=/etc/fleetscale/signing/key
          {{- end }}
          {{- end }}
          {{- if eq .role "actuate" }}
          - --lease-namespace={{ .root.Release.Namespace }}
          {{- end }}
          {{- if eq .role "audit" }}
          - --data=/data/audit
          - --max-size={{ $own.maxSize }}
          {{- with $own.deleteAfter }}
          - {{ printf "--delete-after=%s" . | quote }}
          {{- end }}
          {{- with $own.archive }}
          - {{ printf "--archive=%s/$(POD_NAME)" (trimSuffix "/" .) | quote }}
          {{- end }}
          - --listen={{ if $own.tokenSecret }}0.0.0.0{{ else }}127.0.0.1{{ end }}:8470
          {{- end }}
        envFrom: {{ toJson $own.envFrom }}
        env:
          - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          {{- range $name, $value := $own.env }}
          - {name: {{ $name | quote }}, value: {{ $value | quote }}}
          {{- end }}
          {{- if $own.tokenSecret }}
          - {name: FLEETSCALE_TOKEN, valueFrom: {secretKeyRef: {name: {{ $own.tokenSecret | quote }}, key: token}}}
          {{- end }}
        ports:
          - {name: metrics, containerPort: 9470}
        startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 30}
        livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}
        {{- if eq .role "audit" }}
        # The dashboard matters most when Kafka is down, so its Service drops only a sink that does not answer.
        readinessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 4, timeoutSeconds: 4, failureThreshold: 3}
        {{- else }}
        readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 10, timeoutSeconds: 10}
        {{- end }}
        resources: {{ toJson $own.resources }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
          - {name: scratch, mountPath: /tmp}
          {{- if $inCluster }}
          - {name: config, mountPath: /etc/fleetscale/config, readOnly: true}
          {{- if $signing.enabled }}
          - {name: signing, mountPath: /etc/fleetscale/signing, readOnly: true}
          {{- end }}
          {{- end }}
          {{- if $own.secretName }}
          - {name: secrets, mountPath: /etc/fleetscale/secrets, readOnly: true}
          {{- end }}
          {{- if eq .role "audit" }}
          - {name: data, mountPath: /data}
          {{- end }}
    volumes:
      - {name: scratch, emptyDir: {}}
      {{- if $inCluster }}
      - {name: config, configMap: {name: {{ .root.Release.Name }}-config}}
      {{- if $signing.enabled }}
      - {name: signing, secret: {secretName: {{ default (printf "%s-signing" .root.Release.Name) $signing.secretName | quote }}}}
      {{- end }}
      {{- end }}
      {{- if $own.secretName }}
      - {name: secrets, secret: {secretName: {{ $own.secretName | quote }}}}
      {{- end }}
{{- end }}

{{/* A role and its binding to one of our service accounts. Takes root, role, name, rules and, for a Role, namespace. */}}
{{- define "fleetscale.grant" -}}
{{- $kind := ternary "Role" "ClusterRole" (hasKey . "namespace") }}
{{- $metadata := merge (dict "name" (printf "%s-%s" .root.Release.Name .name)) (pick . "namespace") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{- toYaml .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .root.Release.Name }}-{{ .role }}, namespace: {{ .root.Release.Namespace }}}
{{- end }}
