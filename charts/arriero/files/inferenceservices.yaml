# Generated from operator/arriero_operator by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceservices.arriero.dev
spec:
  group: arriero.dev
  scope: Namespaced
  names:
    kind: InferenceService
    plural: inferenceservices
    singular: inferenceservice
    shortNames:
    - aisvc
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model.source
    - name: Backend
      type: string
      jsonPath: .spec.backend
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: URL
      type: string
      jsonPath: .status.url
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    schema:
      openAPIV3Schema:
        description: A language model, served over OpenAI-style HTTP and TGI's shard gRPC API.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: The model, and how to serve it.
            properties:
              model:
                properties:
                  source:
                    description: hf://repo, hf://repo:Q4_K_M, hf://repo/file.gguf, pvc://claim/path or
                      an https:// GGUF.
                    maxLength: 2048
                    type: string
                    x-kubernetes-validations:
                    - message: use hf://owner/repo, hf://owner/repo:Q4_K_M, hf://owner/repo/file.gguf,
                        pvc://claim/path, or https://host/file.gguf with no password in it
                      rule: self.matches(r'^(?:hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(:[-A-Za-z0-9_]+|/[^\x00-\x1f\x7f]+\.(?i:gguf))?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f\x7f]*)?|https://[-A-Za-z0-9.:\[\]]+/[!-~]*\.(?i:gguf)(\?[!-~]*)?)$')
                    - message: 'must not contain ''..'': give the path from the top'
                      rule: '!self.matches(r''^(?:.*/\.\.(/.*)?)$'')'
                  revision:
                    maxLength: 256
                    type: string
                    x-kubernetes-validations:
                    - message: must be one line, and not empty
                      rule: self.matches(r'^(?:[^\x00-\x1f\x7f]+)$')
                    description: The branch, tag or commit of an hf:// source. A commit keeps all replicas
                      alike.
                  tokenSecretRef:
                    properties:
                      name:
                        description: The Secret, in this namespace.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must name an object: use lower-case letters, digits, ''-'' and ''.'''
                          rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                      key:
                        default: token
                        description: The entry of the Secret that holds the value.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be a Secret''s key: use letters, digits, ''-'', ''_'', ''.'''
                          rule: self.matches(r'^(?:[-._a-zA-Z0-9]+)$')
                    required:
                    - name
                    type: object
                    description: The Hugging Face token, for a gated or private hf:// source.
                  servedName:
                    maxLength: 256
                    type: string
                    x-kubernetes-validations:
                    - message: must be one line, and not empty
                      rule: self.matches(r'^(?:[^\x00-\x1f\x7f]+)$')
                    description: The model's name in the APIs. Defaults to this resource's name.
                  quantization:
                    maxLength: 64
                    type: string
                    x-kubernetes-validations:
                    - message: use one of F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q5_K_S, Q5_1, Q5_0, Q4_K_M,
                        Q4_K_S, Q4_1, Q4_0, Q3_K_L, Q3_K_M, Q3_K_S, Q2_K
                      rule: self.matches(r'^(?:(?i:F32|F16|BF16|Q8_0|Q6_K|Q5_K_M|Q5_K_S|Q5_1|Q5_0|Q4_K_M|Q4_K_S|Q4_1|Q4_0|Q3_K_L|Q3_K_M|Q3_K_S|Q2_K))$')
                    description: The weight type that safetensors are converted to, such as Q4_K_M. Defaults
                      to Q8_0.
                required:
                - source
                type: object
                x-kubernetes-validations:
                - message: 'remove quantization: a GGUF source is served with the weights that it has'
                  rule: '!has(self.quantization) || !self.source.matches(r''^(?:https://.*|hf://[^:]*:.*|.*\.(?i:gguf))$'')'
                - message: 'remove revision: only an hf:// source has one'
                  rule: '!has(self.revision) || self.source.startsWith(''hf://'')'
                - message: 'remove tokenSecretRef: the token is only used for an hf:// source'
                  rule: '!has(self.tokenSecretRef) || self.source.startsWith(''hf://'')'
                description: What to serve.
              backend:
                default: auto
                description: What runs the model. With auto, the runtime chooses.
                enum:
                - auto
                - llamacpp
                type: string
              limits:
                properties:
                  maxInputTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The longest prompt.
                  maxTotalTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The longest prompt and answer together. At most the model's own context
                      length.
                  maxNewTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The longest answer.
                  maxBatchSize:
                    maximum: 256
                    minimum: 1
                    type: integer
                    description: How many sequences a replica generates at once.
                  maxConcurrentRequests:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: How many requests a replica holds, running or waiting, before it refuses
                      more.
                type: object
                x-kubernetes-validations:
                - message: make maxInputTokens less than maxTotalTokens, to leave room for an answer
                  rule: '!has(self.maxInputTokens) || !has(self.maxTotalTokens) || self.maxInputTokens
                    < self.maxTotalTokens'
                description: Bounds on requests. The runtime chooses those that are not given.
              replicas:
                default: 1
                description: How many pods serve the model. Also set through the scale subresource.
                maximum: 2147483647
                minimum: 0
                type: integer
              apiKeySecretRef:
                properties:
                  name:
                    description: The Secret, in this namespace.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must name an object: use lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                  key:
                    default: token
                    description: The entry of the Secret that holds the value.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Secret''s key: use letters, digits, ''-'', ''_'', ''.'''
                      rule: self.matches(r'^(?:[-._a-zA-Z0-9]+)$')
                required:
                - name
                type: object
                description: A key that HTTP and gRPC clients must send as a bearer token.
              cache:
                properties:
                  claimName:
                    description: A PersistentVolumeClaim in this namespace.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must name an object: use lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                required:
                - claimName
                type: object
                description: A volume that keeps downloads and conversions from one pod to the next.
              resources:
                properties:
                  requests:
                    properties:
                      cpu:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: use a Kubernetes quantity, such as 2, 500m or 8Gi
                          rule: string(self).matches(r'^(?:([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$')
                        description: Cores.
                      memory:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: use a Kubernetes quantity, such as 2, 500m or 8Gi
                          rule: string(self).matches(r'^(?:([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$')
                        description: Bytes of memory.
                      ephemeral-storage:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: use a Kubernetes quantity, such as 2, 500m or 8Gi
                          rule: string(self).matches(r'^(?:([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$')
                        description: Bytes of the node's disk, which holds the model unless there is a
                          cache claim.
                    type: object
                    description: What the scheduler reserves for each replica.
                  limits:
                    properties:
                      cpu:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: use a Kubernetes quantity, such as 2, 500m or 8Gi
                          rule: string(self).matches(r'^(?:([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$')
                        description: Cores.
                      memory:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: use a Kubernetes quantity, such as 2, 500m or 8Gi
                          rule: string(self).matches(r'^(?:([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$')
                        description: Bytes of memory.
                      ephemeral-storage:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: use a Kubernetes quantity, such as 2, 500m or 8Gi
                          rule: string(self).matches(r'^(?:([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$')
                        description: Bytes of the node's disk, which holds the model unless there is a
                          cache claim.
                    type: object
                    description: The most that a replica may use. The runtime fits its threads and its
                      KV cache to these.
                type: object
                description: The runtime container's requests and limits.
              args:
                description: More flags for `arriero serve`. They override those that the other fields
                  set.
                items:
                  maxLength: 4096
                  type: string
                  x-kubernetes-validations:
                  - message: 'remove this argument: the operator sets the model, the address and the ports'
                    rule: '!self.matches(r''^(?:--((host|port|grpc-port)(=.*)?)?)$'')'
                  - message: keep the key in a Secret, and name it in apiKeySecretRef
                    rule: '!self.matches(r''^(?:--api-key(=.*)?)$'')'
                maxItems: 64
                type: array
            required:
            - model
            type: object
          status:
            description: What the operator last saw.
            properties:
              observedGeneration:
                default: -1
                description: The generation of the spec that this describes, or -1 before the first reconcile.
                type: integer
              conditions:
                description: Exactly one of Ready, Reconciling and Stalled is True.
                items:
                  properties:
                    type:
                      description: Ready, Reconciling or Stalled.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, for people.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this describes.
                      type: integer
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              url:
                type: string
                description: The HTTP API, from inside the cluster.
              replicas:
                type: integer
                description: How many pods exist.
              readyReplicas:
                type: integer
                description: How many pods serve requests, of this spec or an earlier one.
              selector:
                type: string
                description: Selects the pods, for autoscalers.
            type: object
            default:
              observedGeneration: -1
