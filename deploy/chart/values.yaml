image:
  repository: fleetscale # build deploy/Dockerfile, and push it to your registry
  tag: "" # the chart's appVersion by default
  pullSecrets: []

kafka:
  servers: "" # required: HOST:PORT,...
  topicPrefix: fleetscale.

# OpenShift assigns each namespace its own user and group, and refuses fixed ones. It is detected when Helm talks to
# the cluster; with `helm template`, set this.
openshift: false

priorityClassName: ""
nodeSelector: {}
tolerations: []

# Each role takes `env`, `envFrom` and `secretName`. The Secret is mounted at /etc/fleetscale/secrets.
# Give each role its own Kafka user there, with the FLEETSCALE_KAFKA_* variables.

hub:
  enabled: false

agents:
  replicas: 2
  env: {}
  envFrom: []
  secretName: ""
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}

audit:
  replicas: 2 # each stores everything, on a volume of its own
  tokenSecret: "" # a Secret with the key `token`; without one, reach the dashboard by kubectl port-forward
  maxSize: 20Gi
  deleteAfter: "" # such as 90d; by default nothing is deleted
  archive: "" # such as s3://bucket/prefix; each replica adds its own name
  serviceAccountName: "" # one of yours, for the archive's credentials
  storage: 25Gi
  storageClassName: ""
  env: {}
  envFrom: []
  secretName: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}

cluster:
  name: "" # set it to install the per-cluster part
  config: {} # the contents of the config file

# The watcher and the actuator sign their records; see docs/trust.md.
signing:
  enabled: true
  # A Secret of yours, with the key `key`. Set it to rotate, or if you deploy with `helm template`, as Argo CD does.
  secretName: ""

watch:
  env: {}
  envFrom: []
  secretName: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

actuate:
  enabled: false
  replicas: 2 # one acts, and the other stands by
  serviceAccountAnnotations: {} # for example eks.amazonaws.com/role-arn
  # Rights for `scale` actuators in this cluster:
  # - {namespace: default, apiGroup: cluster.x-k8s.io, resource: machinedeployments, names: [gpu]}
  scaleTargets: []
  env: {}
  envFrom: []
  secretName: ""
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}
