# A cross-encoder, which scores documents against a query at /v1/rerank.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: ms-marco
spec:
  model:
    source: hf://cross-encoder/ms-marco-MiniLM-L6-v2
