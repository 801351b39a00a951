{{- define "fleetscale.watchRules" -}}
- {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
- {apiGroups: [""], resources: [pods, nodes, namespaces, persistentvolumeclaims, persistentvolumes, podtemplates], verbs: [list, watch]}
- {apiGroups: [apps], resources: [daemonsets, replicasets], verbs: [list, watch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [list, watch]}
- {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceslices, resourceclaims, resourceclaimtemplates], verbs: [list, watch]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads, resourceflavors, clusterqueues, localqueues, cohorts, admissionchecks, provisioningrequestconfigs], verbs: [list, watch]}
- {apiGroups: [autoscaling.x-k8s.io], resources: [provisioningrequests], verbs: [list, watch]}
- {apiGroups: [scheduling.k8s.io], resources: [podgroups], verbs: [list, watch]}
{{- end }}

{{- define "fleetscale.actuateRules" -}}
- {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
- {apiGroups: [""], resources: [pods, persistentvolumeclaims, persistentvolumes], verbs: [list]}
- {apiGroups: [""], resources: [pods], verbs: [get]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- $config := .Values.cluster.config }}
{{- $policy := merge (deepCopy (dig "clusters" (toString .Values.cluster.name) "policy" dict $config)) (dig "policy" dict $config) }}
{{- if or $policy.admission_checks $policy.provisioning_classes }}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads/status], verbs: [patch]}
{{- end }}
{{- with $policy.admission_checks }}
- {apiGroups: [kueue.x-k8s.io], resources: [admissionchecks], resourceNames: {{ toJson . }}, verbs: [get]}
- {apiGroups: [kueue.x-k8s.io], resources: [admissionchecks/status], resourceNames: {{ toJson . }}, verbs: [patch]}
{{- end }}
{{- if $policy.provisioning_classes }}
- {apiGroups: [autoscaling.x-k8s.io], resources: [provisioningrequests], verbs: [get]}
- {apiGroups: [autoscaling.x-k8s.io], resources: [provisioningrequests/status], verbs: [patch]}
{{- end }}
{{- end }}

{{- define "fleetscale.scaleRules" -}}
{{- $names := toJson (required "each of actuate.scaleTargets needs names" .names) -}}
- {apiGroups: [{{ .apiGroup }}], resources: [{{ .resource }}], resourceNames: {{ $names }}, verbs: [get]}
- {apiGroups: [{{ .apiGroup }}], resources: [{{ .resource }}/scale], resourceNames: {{ $names }}, verbs: [get, patch]}
{{- if has .resource (list "machinedeployments" "machinesets") }}
- {apiGroups: [{{ .apiGroup }}], resources: [{{ .resource }}], resourceNames: {{ $names }}, verbs: [patch]}
- {apiGroups: [{{ .apiGroup }}], resources: [machinesets], verbs: [list]}
- {apiGroups: [{{ .apiGroup }}], resources: [machines], verbs: [list, patch, delete]}
- {apiGroups: [{{ .apiGroup }}], resources: [clusters], verbs: [get]}
{{- end }}
{{- end }}

{{- if .Values.cluster.name }}
{{- include "fleetscale.grant" (dict "root" . "role" "watch" "name" "watch" "rules" (include "fleetscale.watchRules" . | fromYamlArray)) }}
{{- if .Values.actuate.enabled }}
{{- include "fleetscale.grant" (dict "root" . "role" "actuate" "name" "actuate" "rules" (include "fleetscale.actuateRules" . | fromYamlArray)) }}
{{- $events := `[{apiGroups: [""], resources: [events], verbs: [create]}]` | fromYamlArray }}
{{- include "fleetscale.grant" (dict "root" . "role" "actuate" "name" "events" "namespace" "default" "rules" $events) }}
{{- $lease := `[{apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}, {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [fleetscale-actuator], verbs: [get, patch]}]` | fromYamlArray }}
{{- include "fleetscale.grant" (dict "root" . "role" "actuate" "name" "lease" "namespace" .Release.Namespace "rules" $lease) }}
{{- range $index, $target := .Values.actuate.scaleTargets }}
{{- include "fleetscale.grant" (dict "root" $ "role" "actuate" "name" (printf "scale-%d" $index) "namespace" $target.namespace "rules" (include "fleetscale.scaleRules" $target | fromYamlArray)) }}
{{- end }}
{{- end }}
{{- end }}
