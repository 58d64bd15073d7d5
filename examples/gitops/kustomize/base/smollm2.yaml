apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: smollm2
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    # With a commit here, Git alone says which weights are served, even in a rebuilt cluster.
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
