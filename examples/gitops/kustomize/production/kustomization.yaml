apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - patch: |
      apiVersion: arriero.dev/v1alpha1
      kind: InferenceService
      metadata:
        name: smollm2
      spec:
        # Omit replicas if an autoscaler sets it.
        replicas: 2
        hardware: [{kind: gpu}, {kind: cpu}]
