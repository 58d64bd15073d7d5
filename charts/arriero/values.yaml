image:
  # Required: where `make images REGISTRY=...` put arriero-operator and arriero-runtime.
  registry: ""
  # Defaults to the chart's appVersion. The other runtime images have -cuda, -tpu or -xla after it.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. They must exist in the operator's namespace and in each model's.
  pullSecrets: []

runtime:
  # Whole image references, in place of those above. Changing an image restarts its models.
  image: ""
  cudaImage: ""
  tpuImage: ""
  xlaImage: ""
  # A mirror of the Hugging Face Hub.
  hubEndpoint: ""
  # How long a pod may take to download, convert and load its model.
  startupSeconds: 3600
  # For pods on a GPU, where NVIDIA's container runtime is not the default. Usually "nvidia".
  gpuRuntimeClass: ""

placement:
  # How long a service's pods may have no node before the next hardware option is tried.
  unschedulableSeconds: 120
  # The same for an option with a type and a count, whose node an autoscaler may be making.
  provisionSeconds: 600

# Whether an InferenceService may set args, podTemplate and tgiRouter. Turn off on shared clusters.
allowCustomPods: true

# Serve only these namespaces, with a Role in each. Empty is all of them.
watchNamespaces: []

crds:
  # Install and upgrade the CRD with the chart. Uninstalling never removes it.
  install: true

rbac:
  # Extend the built-in view, edit and admin roles to InferenceServices.
  aggregate: true

networkPolicy:
  enabled: false
  # Model pods in these namespaces, and in watchNamespaces, get a policy too.
  modelNamespaces: []
  # Who may reach models besides the pods of their own namespace, as NetworkPolicy peers.
  clients: []
  # Who may reach the operator's and the models' metrics.
  monitoring: []
  # Where a policy of your own says who may reach models, enabled or not. The policy of a model
  # that spans hosts then leaves its API's ports to yours; elsewhere it opens them to all.
  guardedNamespaces: []

podMonitor:
  # Needs the Prometheus operator's CRDs.
  enabled: false
  labels: {}
  interval: 30s

dashboard:
  # A ConfigMap for Grafana's sidecar to pick up.
  enabled: false
  labels:
    grafana_dashboard: "1"

operator:
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

gateway:
  # One endpoint for all models. spec.autoscaling needs it.
  enabled: false
  replicas: 2
  # Where a model name without a namespace is looked up.
  defaultNamespace: default
  # The Secrets that it may read, as {NAMESPACE: [NAME, ...]}. A model with an API key sleeps only
  # if its Secret is here, as the gateway must check the key before it wakes the model.
  apiKeySecrets: {}
  # How long a request may wait for a model's first replica, and how many may at each gateway pod.
  holdSeconds: 300
  maxHeld: 128
  # How long a gateway pod that is stopping lets its requests go on.
  drainSeconds: 90
  # More flags for arriero-gateway.
  args: []
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
