image:
  # Required: where `make images REGISTRY=...` put arriero-operator and arriero-runtime.
  registry: ""
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. They must exist in the operator's namespace and in each model's.
  pullSecrets: []

runtime:
  # A whole image reference, in place of the one above. Changing the image restarts every model.
  image: ""
  # A mirror of the Hugging Face Hub.
  hubEndpoint: ""
  # How long a pod may take to download, convert and load its model.
  startupSeconds: 3600

# Whether an InferenceService may pass its own flags to the runtime. Turn off on shared clusters.
allowArgs: true

crds:
  # Install and upgrade the CRD with the chart. Uninstalling never removes it.
  install: true

rbac:
  # Extend the built-in view, edit and admin roles to InferenceServices.
  aggregate: true

operator:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
