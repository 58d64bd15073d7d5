# Puts the pods of examples/smollm2.yaml behind a Gateway that has the inference extension.
# You provide the Gateway, and an endpoint picker for this pool with the Service named below.
# The pods export their metrics under vLLM's names, so the picker needs no metric mapping.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: smollm2
spec:
  selector:
    # The InferenceService's status.selector.
    matchLabels:
      app.kubernetes.io/component: server
      arriero.dev/inference-service: smollm2
  targetPorts:
    - number: 8080
  endpointPickerRef:
    name: smollm2-picker
    port:
      number: 9002
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: smollm2
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - backendRefs:
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: smollm2
      timeouts:
        request: 0s # No timeout, as a response may take minutes.
