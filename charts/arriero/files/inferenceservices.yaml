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
      jsonPath: .status.source
    - name: Hardware
      type: string
      jsonPath: .status.placement.hardware
    - name: Backend
      type: string
      jsonPath: .status.placement.backend
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Replicas
      type: string
      jsonPath: .status.replicaSummary
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Task
      type: string
      jsonPath: .status.task
      priority: 1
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
                    description: hf://repo[:Q4_K_M|/file.gguf], pvc://, s3://, gs://, az://, oci:// or
                      an https:// GGUF.
                    maxLength: 2048
                    type: string
                    x-kubernetes-validations:
                    - message: 'this is a page of the Hub: use source: hf://owner/repo'
                      messageExpression: '''this is a page of the Hub: use source: hf://'' + self.find(r''\.co/[^/?#]+(/[^/?#]+)?'').substring(4)
                        + (self.matches(r''/blob/[^/?#]+/[^?#]+\.(?i:gguf)'') ? self.find(r''/blob/[^/?#]+/[^?#]+\.(?i:gguf)'').substring(size(self.find(r''/(tree|blob)/[^/?#]+'')))
                        : '''') + (self.find(r''/(tree|blob)/[^/?#]+'') in ['''', ''/tree/main'', ''/blob/main'']
                        ? '''' : '', and revision: '' + self.find(r''/(tree|blob)/[^/?#]+'').substring(6))'
                      rule: '!self.matches(r''^(?:(https?://)?(www\.)?(huggingface|hf)\.co/[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(/|/(tree|blob)/[!-~]+)?([?#][!-~]*)?)$'')'
                    - message: use hf://owner/repo, hf://owner/repo:Q4_K_M, hf://owner/repo/file.gguf,
                        pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path, oci://registry/repo:tag,
                        or https://host/file.gguf with no password in it
                      rule: self.matches(r'^(?:hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(:[-A-Za-z0-9_]+|/[^\x00-\x1f\x7f]+\.(?i:gguf))?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f\x7f]*)?|https://[-A-Za-z0-9.:\[\]]+/[!-~]*\.(?i:gguf)(\?[!-~]*)?|(s3://|gs://|az://([-a-z0-9]+@)?)[A-Za-z0-9_][-A-Za-z0-9_.]*(/[^\x00-\x1f\x7f?]*)?|oci://[-A-Za-z0-9.:\[\]]+/[-a-z0-9_./]+(:[A-Za-z0-9_][-A-Za-z0-9_.]*)?(@sha256:[0-9a-f]{64})?|(https?://)?(www\.)?(huggingface|hf)\.co/[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(/|/(tree|blob)/[!-~]+)?([?#][!-~]*)?)$')
                    - message: 'must not contain ''..'': give the path from the top'
                      rule: '!self.matches(r''^(?:.*/\.\.(/.*)?)$'')'
                  revision:
                    maxLength: 256
                    type: string
                    x-kubernetes-validations:
                    - message: must be one line, and not empty
                      rule: self.matches(r'^(?:[^\x00-\x1f\x7f]+)$')
                    description: The branch, tag or commit of an hf:// source. It is resolved once, and
                      pinned.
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
                    description: The Hugging Face token, for a gated or private model, adapter or base
                      on the Hub.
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
                        Q4_K_S, Q4_1, Q4_0, Q3_K_L, Q3_K_M, Q3_K_S, Q2_K, INT8
                      rule: self.matches(r'^(?:(?i:F32|F16|BF16|Q8_0|Q6_K|Q5_K_M|Q5_K_S|Q5_1|Q5_0|Q4_K_M|Q4_K_S|Q4_1|Q4_0|Q3_K_L|Q3_K_M|Q3_K_S|Q2_K|INT8))$')
                    description: The weight type that safetensors are converted to, such as Q4_K_M, or
                      int8 on JAX.
                  chatTemplate:
                    properties:
                      configMapKeyRef:
                        properties:
                          name:
                            description: The ConfigMap, in this namespace.
                            maxLength: 253
                            type: string
                            x-kubernetes-validations:
                            - message: 'must name an object: use lower-case letters, digits, ''-'' and
                                ''.'''
                              rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                          key:
                            description: The entry of the ConfigMap that holds the value.
                            maxLength: 253
                            type: string
                            x-kubernetes-validations:
                            - message: 'must be a ConfigMap''s key: use letters, digits, ''-'', ''_'',
                                ''.'''
                              rule: self.matches(r'^(?:\.?[-_a-zA-Z0-9][-._a-zA-Z0-9]*)$')
                        required:
                        - name
                        - key
                        type: object
                        description: The template's Jinja text. A pod reads it once, as it starts.
                    required:
                    - configMapKeyRef
                    type: object
                    description: A chat template that replaces the model's own.
                  draft:
                    properties:
                      source:
                        description: As model.source. An hf:// source is pinned, and read with model.tokenSecretRef.
                        maxLength: 2048
                        type: string
                        x-kubernetes-validations:
                        - message: 'this is a page of the Hub: use source: hf://owner/repo'
                          messageExpression: '''this is a page of the Hub: use source: hf://'' + self.find(r''\.co/[^/?#]+(/[^/?#]+)?'').substring(4)
                            + (self.matches(r''/blob/[^/?#]+/[^?#]+\.(?i:gguf)'') ? self.find(r''/blob/[^/?#]+/[^?#]+\.(?i:gguf)'').substring(size(self.find(r''/(tree|blob)/[^/?#]+'')))
                            : '''') + (self.find(r''/(tree|blob)/[^/?#]+'') in ['''', ''/tree/main'',
                            ''/blob/main''] ? '''' : '', and revision: '' + self.find(r''/(tree|blob)/[^/?#]+'').substring(6))'
                          rule: '!self.matches(r''^(?:(https?://)?(www\.)?(huggingface|hf)\.co/[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(/|/(tree|blob)/[!-~]+)?([?#][!-~]*)?)$'')'
                        - message: use hf://owner/repo, hf://owner/repo:Q4_K_M, hf://owner/repo/file.gguf,
                            pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path,
                            oci://registry/repo:tag, or https://host/file.gguf with no password in it
                          rule: self.matches(r'^(?:hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(:[-A-Za-z0-9_]+|/[^\x00-\x1f\x7f]+\.(?i:gguf))?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f\x7f]*)?|https://[-A-Za-z0-9.:\[\]]+/[!-~]*\.(?i:gguf)(\?[!-~]*)?|(s3://|gs://|az://([-a-z0-9]+@)?)[A-Za-z0-9_][-A-Za-z0-9_.]*(/[^\x00-\x1f\x7f?]*)?|oci://[-A-Za-z0-9.:\[\]]+/[-a-z0-9_./]+(:[A-Za-z0-9_][-A-Za-z0-9_.]*)?(@sha256:[0-9a-f]{64})?|(https?://)?(www\.)?(huggingface|hf)\.co/[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(/|/(tree|blob)/[!-~]+)?([?#][!-~]*)?)$')
                        - message: 'must not contain ''..'': give the path from the top'
                          rule: '!self.matches(r''^(?:.*/\.\.(/.*)?)$'')'
                    required:
                    - source
                    type: object
                    description: A small model with the same vocabulary, which proposes tokens for speculative
                      decoding.
                  task:
                    enum:
                    - auto
                    - generate
                    - embed
                    - rerank
                    type: string
                    description: What to serve the model for. With auto, the default, the model's own
                      files decide.
                  adapters:
                    items:
                      properties:
                        name:
                          description: What a request gives as its model, to be answered with this adapter.
                          maxLength: 128
                          type: string
                          x-kubernetes-validations:
                          - message: 'use 1 to 128 letters, digits and . _ / : -, with a letter or a digit
                              first'
                            rule: self.matches(r'^(?:[A-Za-z0-9][A-Za-z0-9._/:-]{0,127})$')
                        source:
                          description: 'As model.source: a folder in PEFT''s layout, or a GGUF file.'
                          maxLength: 2048
                          type: string
                          x-kubernetes-validations:
                          - message: 'this is a page of the Hub: use source: hf://owner/repo'
                            messageExpression: '''this is a page of the Hub: use source: hf://'' + self.find(r''\.co/[^/?#]+(/[^/?#]+)?'').substring(4)
                              + (self.matches(r''/blob/[^/?#]+/[^?#]+\.(?i:gguf)'') ? self.find(r''/blob/[^/?#]+/[^?#]+\.(?i:gguf)'').substring(size(self.find(r''/(tree|blob)/[^/?#]+'')))
                              : '''') + (self.find(r''/(tree|blob)/[^/?#]+'') in ['''', ''/tree/main'',
                              ''/blob/main''] ? '''' : '', and revision: '' + self.find(r''/(tree|blob)/[^/?#]+'').substring(6))'
                            rule: '!self.matches(r''^(?:(https?://)?(www\.)?(huggingface|hf)\.co/[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(/|/(tree|blob)/[!-~]+)?([?#][!-~]*)?)$'')'
                          - message: use hf://owner/repo, hf://owner/repo:Q4_K_M, hf://owner/repo/file.gguf,
                              pvc://claim/path, s3://bucket/path, gs://bucket/path, az://container/path,
                              oci://registry/repo:tag, or https://host/file.gguf with no password in it
                            rule: self.matches(r'^(?:hf://[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(:[-A-Za-z0-9_]+|/[^\x00-\x1f\x7f]+\.(?i:gguf))?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f\x7f]*)?|https://[-A-Za-z0-9.:\[\]]+/[!-~]*\.(?i:gguf)(\?[!-~]*)?|(s3://|gs://|az://([-a-z0-9]+@)?)[A-Za-z0-9_][-A-Za-z0-9_.]*(/[^\x00-\x1f\x7f?]*)?|oci://[-A-Za-z0-9.:\[\]]+/[-a-z0-9_./]+(:[A-Za-z0-9_][-A-Za-z0-9_.]*)?(@sha256:[0-9a-f]{64})?|(https?://)?(www\.)?(huggingface|hf)\.co/[A-Za-z0-9_][-A-Za-z0-9_.]*(/[A-Za-z0-9_][-A-Za-z0-9_.]*)?(/|/(tree|blob)/[!-~]+)?([?#][!-~]*)?)$')
                          - message: 'must not contain ''..'': give the path from the top'
                            rule: '!self.matches(r''^(?:.*/\.\.(/.*)?)$'')'
                        revision:
                          maxLength: 256
                          type: string
                          x-kubernetes-validations:
                          - message: must be one line, and not empty
                            rule: self.matches(r'^(?:[^\x00-\x1f\x7f]+)$')
                          description: The branch, tag or commit of an hf:// source. It is resolved once,
                            and pinned.
                      required:
                      - name
                      - source
                      type: object
                      x-kubernetes-validations:
                      - message: 'remove revision: only an hf:// source has one'
                        rule: '!has(self.revision) || self.source.startsWith(''hf://'')'
                    maxItems: 64
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                    description: LoRA adapters. Even an empty list reserves their memory. Edits need no
                      restart.
                required:
                - source
                type: object
                x-kubernetes-validations:
                - message: 'remove quantization: a GGUF source is served with the weights that it has'
                  rule: '!has(self.quantization) || !self.source.matches(r''^(?:https://.*|hf://[^:]*:.*|.*\.(?i:gguf))$'')'
                - message: 'remove revision: only an hf:// source has one'
                  rule: '!has(self.revision) || self.source.startsWith(''hf://'')'
                - message: 'remove tokenSecretRef: the token is for the Hub, and not for an https:// source'
                  rule: '!has(self.tokenSecretRef) || has(self.adapters) || !self.source.startsWith(''https:'')
                    || (has(self.draft) && self.draft.source.startsWith(''hf://''))'
                - message: rename the adapter that has the name under which the model itself is served
                  rule: '!has(self.adapters) || !has(self.servedName) || self.adapters.all(adapter, adapter.name
                    != self.servedName)'
                description: What to serve.
              hardware:
                description: 'Options in order of preference. Default: tpu, gpu, and cpu if no accelerator
                  could fit.'
                items:
                  properties:
                    kind:
                      description: The kind of device.
                      enum:
                      - tpu
                      - gpu
                      - cpu
                      type: string
                    type:
                      maxLength: 32
                      type: string
                      description: A short name, such as v5e or l4. With count, it is tried even if no
                        such node exists yet.
                    count:
                      maximum: 4096
                      minimum: 1
                      type: integer
                      description: 'Devices for each replica, or cores for cpu. Default: the fewest that
                        the model fits.'
                    hosts:
                      maximum: 1024
                      minimum: 1
                      type: integer
                      description: 'Pods for each replica, which share count equally. Default: the fewest
                        that fit the model.'
                    topology:
                      maxLength: 16
                      type: string
                      x-kubernetes-validations:
                      - message: write it as 2x4 or 2x2x1
                        rule: self.matches(r'^(?:[0-9]+(x[0-9]+){1,2})$')
                      description: A TPU slice's shape, such as 2x4.
                    nodeSelector:
                      description: Labels that the nodes must have.
                      maxProperties: 32
                      type: object
                      additionalProperties:
                        maxLength: 63
                        type: string
                  required:
                  - kind
                  type: object
                  x-kubernetes-validations:
                  - message: use one of the tpu types v4, v5e, v5p, v6e, 7x, or a nodeSelector in place
                      of type
                    rule: self.kind != 'tpu' || !has(self.type) || self.type.matches(r'^(?:(?i:v4|v5e|v5p|v6e|7x))$')
                  - message: use one of the gpu types t4, l4, a10g, l40s, a100, a100-80gb, h100, h200,
                      b200, gb200, rtx-pro-6000, or a nodeSelector in place of type
                    rule: self.kind != 'gpu' || !has(self.type) || self.type.matches(r'^(?:(?i:t4|l4|a10g|l40s|a100|a100-80gb|h100|h200|b200|gb200|rtx-pro-6000))$')
                  - message: 'remove type: choose among CPU nodes with nodeSelector'
                    rule: self.kind != 'cpu' || !has(self.type)
                  - message: 'remove topology: only a tpu has one'
                    rule: self.kind == 'tpu' || !has(self.topology)
                  - message: 'make count a multiple of hosts: it is for the whole replica'
                    rule: '!has(self.hosts) || !has(self.count) || self.count % self.hosts == 0'
                maxItems: 16
                type: array
              backend:
                default: auto
                description: What runs the model. With auto, it is chosen by the hardware and the model.
                enum:
                - auto
                - native
                - llamacpp
                - jax
                - torch
                - torch-xla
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
                    maximum: 1024
                    minimum: 1
                    type: integer
                    description: How many sequences a replica generates at once. llama.cpp allows up to
                      256.
                  maxConcurrentRequests:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: How many requests a replica holds, running or waiting, before it refuses
                      more.
                  kvCacheTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The KV cache that hardware must have room for. Default: one context,
                      and four if it can.'
                  maxTotalLoraRank:
                    maximum: 4096
                    minimum: 1
                    type: integer
                    description: 'What the ranks of model.adapters may sum to, which reserves their memory.
                      Default: 128.'
                type: object
                x-kubernetes-validations:
                - message: make kvCacheTokens at least maxTotalTokens, so that one full context fits
                  rule: '!has(self.kvCacheTokens) || !has(self.maxTotalTokens) || self.maxTotalTokens
                    <= self.kvCacheTokens'
                - message: make maxInputTokens less than maxTotalTokens, to leave room for an answer
                  rule: '!has(self.maxInputTokens) || !has(self.maxTotalTokens) || self.maxInputTokens
                    < self.maxTotalTokens'
                description: Bounds on requests. The runtime chooses those that are not given.
              replicas:
                default: 1
                description: How many copies serve the model. Also set through the scale subresource.
                maximum: 2147483647
                minimum: 0
                type: integer
              autoscaling:
                properties:
                  minReplicas:
                    default: 1
                    description: The fewest replicas. With 0, an idle model stops until the gateway gets
                      a request.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  maxReplicas:
                    description: The most replicas that the gateway may scale to.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  targetConcurrency:
                    default: 16
                    description: The number of running and waiting requests per replica that the gateway
                      aims for.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  idleSeconds:
                    default: 300
                    description: How long a replica must have been unneeded before it is stopped.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                required:
                - maxReplicas
                type: object
                x-kubernetes-validations:
                - message: make maxReplicas at least minReplicas
                  rule: self.minReplicas <= self.maxReplicas
                description: Has the gateway scale the pods by their load. Then replicas is ignored.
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
                description: The keys, one a line, of which HTTP and gRPC clients must send one. Edits
                  need no restart.
              credentialsSecretRef:
                properties:
                  name:
                    description: The Secret, in this namespace.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must name an object: use lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                required:
                - name
                type: object
                description: A Secret of variables for an object store, such as AWS_ACCESS_KEY_ID, or
                  a registry login.
              serviceAccountName:
                maxLength: 253
                type: string
                x-kubernetes-validations:
                - message: 'must name an object: use lower-case letters, digits, ''-'' and ''.'''
                  rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                description: The pods' ServiceAccount, which gives them a cloud identity. Its token is
                  not mounted.
              priorityClassName:
                maxLength: 253
                type: string
                x-kubernetes-validations:
                - message: 'must name an object: use lower-case letters, digits, ''-'' and ''.'''
                  rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                description: The pods' PriorityClass.
              tolerations:
                description: Taints that the pods tolerate, beside the usual ones of GPU and TPU nodes.
                items:
                  properties:
                    key:
                      maxLength: 317
                      type: string
                      description: The taint's key. With operator Exists and no key, every taint is tolerated.
                    operator:
                      enum:
                      - Equal
                      - Exists
                      type: string
                      description: Equal, the default, compares the value too.
                    value:
                      maxLength: 63
                      type: string
                      description: The taint's value.
                    effect:
                      enum:
                      - ''
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                      description: The taint's effect. Without one, every effect is tolerated.
                    tolerationSeconds:
                      type: integer
                      description: How long a running pod stays after its node gets a NoExecute taint.
                  type: object
                maxItems: 64
                type: array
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
                        description: CPU cores.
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
                      nvidia.com/gpu:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: 'remove this, and use hardware: [{kind: gpu, count: N}]'
                          messageExpression: '''remove this, and use hardware: [{kind: gpu, count: ''
                            + (string(self) == ''1'' ? ''1'' : string(self) == ''2'' ? ''2'' : string(self)
                            == ''4'' ? ''4'' : string(self) == ''8'' ? ''8'' : string(self) == ''16''
                            ? ''16'' : ''N'') + ''}]'''
                          rule: 'false'
                        description: Not allowed. Ask for GPUs in spec.hardware.
                      google.com/tpu:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: 'remove this, and use hardware: [{kind: tpu, count: N}]'
                          messageExpression: '''remove this, and use hardware: [{kind: tpu, count: ''
                            + (string(self) == ''1'' ? ''1'' : string(self) == ''2'' ? ''2'' : string(self)
                            == ''4'' ? ''4'' : string(self) == ''8'' ? ''8'' : string(self) == ''16''
                            ? ''16'' : ''N'') + ''}]'''
                          rule: 'false'
                        description: Not allowed. Ask for TPUs in spec.hardware.
                    type: object
                    description: What the scheduler reserves for each replica, in place of what the operator
                      computes.
                  limits:
                    properties:
                      cpu:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: use a Kubernetes quantity, such as 2, 500m or 8Gi
                          rule: string(self).matches(r'^(?:([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?)$')
                        description: CPU cores.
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
                      nvidia.com/gpu:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: 'remove this, and use hardware: [{kind: gpu, count: N}]'
                          messageExpression: '''remove this, and use hardware: [{kind: gpu, count: ''
                            + (string(self) == ''1'' ? ''1'' : string(self) == ''2'' ? ''2'' : string(self)
                            == ''4'' ? ''4'' : string(self) == ''8'' ? ''8'' : string(self) == ''16''
                            ? ''16'' : ''N'') + ''}]'''
                          rule: 'false'
                        description: Not allowed. Ask for GPUs in spec.hardware.
                      google.com/tpu:
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: 'remove this, and use hardware: [{kind: tpu, count: N}]'
                          messageExpression: '''remove this, and use hardware: [{kind: tpu, count: ''
                            + (string(self) == ''1'' ? ''1'' : string(self) == ''2'' ? ''2'' : string(self)
                            == ''4'' ? ''4'' : string(self) == ''8'' ? ''8'' : string(self) == ''16''
                            ? ''16'' : ''N'') + ''}]'''
                          rule: 'false'
                        description: Not allowed. Ask for TPUs in spec.hardware.
                    type: object
                    description: The most that a replica may use. The runtime fits its threads and its
                      KV cache to these.
                type: object
                description: The runtime container's requests and limits.
              rollout:
                properties:
                  strategy:
                    default: Auto
                    description: Surge starts a new pod first. Replace stops an old one first. Auto surges
                      if it fits.
                    enum:
                    - Auto
                    - Surge
                    - Replace
                    type: string
                type: object
                description: How pods are replaced when the spec changes.
              tgiRouter:
                properties:
                  image:
                    description: An image that has text-generation-router on its PATH.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an image reference, with no spaces
                      rule: self.matches(r'^(?:[!-~]+)$')
                required:
                - image
                type: object
                description: Runs TGI's own router in the pod, which then takes all traffic.
              args:
                description: More flags for `arriero serve`. They override those that the other fields
                  set.
                items:
                  maxLength: 4096
                  type: string
                  x-kubernetes-validations:
                  - message: 'remove this argument: the operator sets the model, the address and the ports'
                    rule: '!self.matches(r''^(?:--((host|port|grpc-port)(=.*)?)?)$'')'
                  - message: remove this argument, and set hosts in hardware
                    rule: '!self.matches(r''^(?:--(hosts|host-index|coordinator)(=.*)?)$'')'
                  - message: remove this argument, and set model.source
                    rule: '!self.matches(r''^(?:(-m|--model|-mu|--model[-_]url|-hf|-hfr|--hf[-_]repo|-hff|--hf[-_]file)(=.*)?)$'')'
                  - message: remove this argument, and set model.adapters
                    rule: '!self.matches(r''^(?:--lora-file(=.*)?)$'')'
                  - message: keep the key in a Secret, and name it in apiKeySecretRef
                    rule: '!self.matches(r''^(?:--api[-_]key([-_]file)?(=.*)?)$'')'
                maxItems: 64
                type: array
              podTemplate:
                properties:
                  metadata:
                    description: Labels and annotations for the pods.
                    properties:
                      labels:
                        description: Extra labels for the pods.
                        type: object
                        additionalProperties:
                          type: string
                      annotations:
                        description: Extra annotations for the pods.
                        type: object
                        additionalProperties:
                          type: string
                    type: object
                  spec:
                    description: Any fields of a PodSpec.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: A strategic-merge patch for the pods. Arriero's container is named runtime.
            required:
            - model
            type: object
            x-kubernetes-validations:
            - message: make autoscaling.targetConcurrency less than limits.maxConcurrentRequests (unless
                set, 128 or a larger limits.maxBatchSize), or no load could ever exceed it
              rule: '!has(self.autoscaling) || self.autoscaling.targetConcurrency < (has(self.limits)
                && has(self.limits.maxConcurrentRequests) ? self.limits.maxConcurrentRequests : has(self.limits)
                && has(self.limits.maxBatchSize) && self.limits.maxBatchSize > 128 ? self.limits.maxBatchSize
                : 128)'
            - message: 'remove model.draft or hardware''s hosts: a model with a draft cannot span hosts'
              rule: '!has(self.model.draft) || !has(self.hardware) || self.hardware.all(option, !has(option.hosts)
                || option.hosts == 1)'
            - message: 'remove model.chatTemplate or tgiRouter: TGI''s router renders the model''s own
                template'
              rule: '!has(self.model.chatTemplate) || !has(self.tgiRouter)'
            - message: 'remove tgiRouter: TGI''s router reads a tokenizer only from hf:// or pvc://'
              rule: '!has(self.tgiRouter) || !self.model.source.matches(r''^(?:(s3|gs|az|oci)://.*)$'')'
            - message: 'remove credentialsSecretRef: it is for s3://, gs://, az:// and oci:// sources,
                and a Hub token goes in model.tokenSecretRef (to keep it for adapters to come, set limits.maxTotalLoraRank)'
              rule: '!has(self.credentialsSecretRef) || self.model.source.matches(r''^(?:(s3|gs|az|oci)://.*)$'')
                || (has(self.limits) && has(self.limits.maxTotalLoraRank)) || has(self.model.adapters)
                || (has(self.model.draft) && self.model.draft.source.matches(r''^(?:(s3|gs|az|oci)://.*)$''))'
            - message: 'remove limits.maxTotalLoraRank: it is only for a model that generates text, and
                model.task says otherwise'
              rule: '!(has(self.model.task) && self.model.task in [''embed'', ''rerank''] && has(self.limits)
                && has(self.limits.maxTotalLoraRank))'
            - message: 'remove model.adapters: it is only for a model that generates text, and model.task
                says otherwise'
              rule: '!(has(self.model.task) && self.model.task in [''embed'', ''rerank''] && has(self.model.adapters))'
            - message: 'remove model.chatTemplate: it is only for a model that generates text, and model.task
                says otherwise'
              rule: '!(has(self.model.task) && self.model.task in [''embed'', ''rerank''] && has(self.model.chatTemplate))'
            - message: 'remove model.draft: it is only for a model that generates text, and model.task
                says otherwise'
              rule: '!(has(self.model.task) && self.model.task in [''embed'', ''rerank''] && has(self.model.draft))'
            - message: 'remove limits.kvCacheTokens: it is only for a model that generates text, and model.task
                says otherwise'
              rule: '!(has(self.model.task) && self.model.task in [''embed'', ''rerank''] && has(self.limits)
                && has(self.limits.kvCacheTokens))'
            - message: 'remove limits.maxNewTokens: it is only for a model that generates text, and model.task
                says otherwise'
              rule: '!(has(self.model.task) && self.model.task in [''embed'', ''rerank''] && has(self.limits)
                && has(self.limits.maxNewTokens))'
            - message: 'remove tgiRouter: it is only for a model that generates text, and model.task says
                otherwise'
              rule: '!(has(self.model.task) && self.model.task in [''embed'', ''rerank''] && has(self.tgiRouter))'
          status:
            description: The state of the service, as the operator last observed it.
            properties:
              observedGeneration:
                description: The generation of the spec that this describes, or -1 before the first reconcile.
                type: integer
              conditions:
                description: Exactly one of Ready, Reconciling and Stalled is True.
                items:
                  properties:
                    type:
                      description: Ready, Reconciling, Stalled, ModelResolved, Placed, Available or AdaptersReady.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause of the status, as one CamelCase word.
                      type: string
                    message:
                      description: The cause of the status, as a human-readable message.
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
              phase:
                type: string
                description: 'For people: how far the slowest new replica is ("Downloading 43%"), or Ready''s
                  reason.'
              source:
                type: string
                description: model.source, without the query of a URL.
              task:
                enum:
                - generate
                - embed
                - rerank
                type: string
                description: 'What the model is served for: model.task, or else what its own files say.'
              adapters:
                items:
                  properties:
                    name:
                      description: The adapter's name in model.adapters.
                      type: string
                    state:
                      description: Ready once every serving replica has it, and Failed if one cannot load
                        it.
                      enum:
                      - Loading
                      - Ready
                      - Failed
                      type: string
                    readyReplicas:
                      description: How many replicas serve it.
                      type: integer
                    rank:
                      type: integer
                      description: What it takes of limits.maxTotalLoraRank.
                    revision:
                      type: string
                      description: The commit, or the version in a store or a registry, that every replica
                        loads.
                    reason:
                      type: string
                      description: Why it is not Ready, as one CamelCase word.
                    message:
                      type: string
                      description: Why it is not Ready, as a human-readable message.
                    observedFor:
                      description: A digest of the entry that this describes, and of the arriero.dev/replace
                        annotation.
                      type: string
                  required:
                  - name
                  - state
                  type: object
                type: array
                description: The state of each of model.adapters.
              url:
                type: string
                description: The URL of the HTTP API, inside the cluster.
              model:
                properties:
                  inspectedFor:
                    description: A digest of the source and the revision that were asked for.
                    type: string
                  format:
                    description: How the weights are stored.
                    enum:
                    - safetensors
                    - gguf
                    type: string
                  architecture:
                    description: The model's family.
                    type: string
                  revision:
                    type: string
                    description: The Hub commit that every replica serves.
                  parameters:
                    description: The number of parameters.
                    type: integer
                    minimum: 1
                  weightType:
                    description: The type that the weights are stored in.
                    type: string
                  weightBytes:
                    description: The size of the weights as stored, in bytes.
                    type: integer
                    minimum: 1
                  layers:
                    description: The number of transformer layers.
                    type: integer
                    minimum: 1
                  hiddenSize:
                    description: The model's hidden size.
                    type: integer
                    minimum: 1
                  intermediateSize:
                    description: The intermediate size of the feed-forward network.
                    type: integer
                    minimum: 1
                  heads:
                    description: The number of query heads.
                    type: integer
                    minimum: 1
                  kvHeads:
                    description: The number of key and value heads.
                    type: integer
                    minimum: 1
                  headDim:
                    description: The dimension of an attention head.
                    type: integer
                    minimum: 1
                  vocabSize:
                    description: The number of tokens in the vocabulary.
                    type: integer
                    minimum: 1
                  contextLength:
                    description: The longest sequence that the model can use.
                    type: integer
                    minimum: 1
                  servedContextLength:
                    type: integer
                    description: The longest sequence on llama.cpp and JAX, where a sliding window shortens
                      it.
                    minimum: 1
                  ropeScaling:
                    description: The type of RoPE scaling.
                    type: string
                  kvBytesPerToken:
                    type: integer
                    description: The bytes of KV cache that one token takes, at 16 bits.
                  experts:
                    type: integer
                    description: The number of experts in each layer of a mixture of experts.
                    minimum: 1
                  llamacppOnly:
                    type: string
                    description: A feature of the GGUF that only llama.cpp implements.
                  nativeKernels:
                    type: boolean
                    description: Whether the native backend can run the model.
                  task:
                    enum:
                    - generate
                    - embed
                    - rerank
                    type: string
                    description: What the model's files say that it is for. If not set, it generates text.
                  loraRank:
                    type: integer
                    description: Set if the source is a LoRA adapter. The other facts, but for revision,
                      are its base's.
                    minimum: 1
                  kvGroups:
                    items:
                      properties:
                        layers:
                          description: The number of layers that cache the same.
                          type: integer
                          minimum: 1
                        kvHeads:
                          description: The number of key and value heads in each.
                          type: integer
                          minimum: 1
                        keySize:
                          description: The dimension of a key, or of the latent in latent attention.
                          type: integer
                          minimum: 1
                        valueSize:
                          description: The dimension of a value, or 0 in latent attention.
                          minimum: 0
                          type: integer
                        window:
                          type: integer
                          description: The most tokens that one attends to, in sliding-window or chunked
                            attention.
                          minimum: 1
                      required:
                      - layers
                      - kvHeads
                      - keySize
                      - valueSize
                      type: object
                      x-kubernetes-map-type: atomic
                    type: array
                    description: What the layers cache for each token, unless all have the heads above
                      and no window.
                  stateBytes:
                    type: integer
                    description: The size of the recurrent layers' state for one sequence, in bytes.
                    minimum: 1
                  multimodal:
                    type: string
                    description: The family of a multimodal checkpoint. It is served as text only, by
                      its language model.
                  unusedBytes:
                    minimum: 0
                    type: integer
                    description: The size of the tensors that are downloaded and never loaded, in bytes.
                  torchOnly:
                    type: string
                    description: A feature of the model that torch has and torch-xla lacks.
                  runsOn:
                    type: object
                    description: The backends that can run the model on each kind of device, the automatic
                      choice first.
                    additionalProperties:
                      items:
                        type: string
                      type: array
                  draft:
                    properties:
                      inspectedFor:
                        description: A digest of the source and the revision that were asked for.
                        type: string
                      format:
                        description: How the weights are stored.
                        enum:
                        - safetensors
                        - gguf
                        type: string
                      architecture:
                        description: The model's family.
                        type: string
                      revision:
                        type: string
                        description: The Hub commit that every replica serves.
                      parameters:
                        description: The number of parameters.
                        type: integer
                        minimum: 1
                      weightType:
                        description: The type that the weights are stored in.
                        type: string
                      weightBytes:
                        description: The size of the weights as stored, in bytes.
                        type: integer
                        minimum: 1
                      layers:
                        description: The number of transformer layers.
                        type: integer
                        minimum: 1
                      hiddenSize:
                        description: The model's hidden size.
                        type: integer
                        minimum: 1
                      intermediateSize:
                        description: The intermediate size of the feed-forward network.
                        type: integer
                        minimum: 1
                      heads:
                        description: The number of query heads.
                        type: integer
                        minimum: 1
                      kvHeads:
                        description: The number of key and value heads.
                        type: integer
                        minimum: 1
                      headDim:
                        description: The dimension of an attention head.
                        type: integer
                        minimum: 1
                      vocabSize:
                        description: The number of tokens in the vocabulary.
                        type: integer
                        minimum: 1
                      contextLength:
                        description: The longest sequence that the model can use.
                        type: integer
                        minimum: 1
                      servedContextLength:
                        type: integer
                        description: The longest sequence on llama.cpp and JAX, where a sliding window
                          shortens it.
                        minimum: 1
                      ropeScaling:
                        description: The type of RoPE scaling.
                        type: string
                      kvBytesPerToken:
                        type: integer
                        description: The bytes of KV cache that one token takes, at 16 bits.
                      experts:
                        type: integer
                        description: The number of experts in each layer of a mixture of experts.
                        minimum: 1
                      llamacppOnly:
                        type: string
                        description: A feature of the GGUF that only llama.cpp implements.
                      nativeKernels:
                        type: boolean
                        description: Whether the native backend can run the model.
                      task:
                        enum:
                        - generate
                        - embed
                        - rerank
                        type: string
                        description: What the model's files say that it is for. If not set, it generates
                          text.
                      loraRank:
                        type: integer
                        description: Set if the source is a LoRA adapter. The other facts, but for revision,
                          are its base's.
                        minimum: 1
                      kvGroups:
                        items:
                          properties:
                            layers:
                              description: The number of layers that cache the same.
                              type: integer
                              minimum: 1
                            kvHeads:
                              description: The number of key and value heads in each.
                              type: integer
                              minimum: 1
                            keySize:
                              description: The dimension of a key, or of the latent in latent attention.
                              type: integer
                              minimum: 1
                            valueSize:
                              description: The dimension of a value, or 0 in latent attention.
                              minimum: 0
                              type: integer
                            window:
                              type: integer
                              description: The most tokens that one attends to, in sliding-window or chunked
                                attention.
                              minimum: 1
                          required:
                          - layers
                          - kvHeads
                          - keySize
                          - valueSize
                          type: object
                          x-kubernetes-map-type: atomic
                        type: array
                        description: What the layers cache for each token, unless all have the heads above
                          and no window.
                      stateBytes:
                        type: integer
                        description: The size of the recurrent layers' state for one sequence, in bytes.
                        minimum: 1
                      multimodal:
                        type: string
                        description: The family of a multimodal checkpoint. It is served as text only,
                          by its language model.
                      unusedBytes:
                        minimum: 0
                        type: integer
                        description: The size of the tensors that are downloaded and never loaded, in
                          bytes.
                      torchOnly:
                        type: string
                        description: A feature of the model that torch has and torch-xla lacks.
                      runsOn:
                        type: object
                        description: The backends that can run the model on each kind of device, the automatic
                          choice first.
                        additionalProperties:
                          items:
                            type: string
                          type: array
                    required:
                    - format
                    - architecture
                    - parameters
                    - weightType
                    - weightBytes
                    - layers
                    - hiddenSize
                    - intermediateSize
                    - heads
                    - kvHeads
                    - headDim
                    - vocabSize
                    - contextLength
                    type: object
                    x-kubernetes-map-type: atomic
                    description: The same facts about the draft model.
                required:
                - format
                - architecture
                - parameters
                - weightType
                - weightBytes
                - layers
                - hiddenSize
                - intermediateSize
                - heads
                - kvHeads
                - headDim
                - vocabSize
                - contextLength
                type: object
                x-kubernetes-map-type: atomic
                description: The facts about the model that the inspect Job read.
              placement:
                properties:
                  hardware:
                    type: string
                    description: What each replica runs on, in short.
                  backend:
                    type: string
                    description: The backend that runs the model.
                  weightType:
                    type: string
                    description: The type that the weights are served in.
                  departure:
                    properties:
                      backend:
                        description: The backend that the pods reported they can run.
                        type: string
                      weightType:
                        description: The weight type that the pods reported they can serve.
                        type: string
                      reason:
                        description: What the operator had planned, and why the pods could not follow
                          that.
                        type: string
                      key:
                        description: A digest of the pool, the plan and the pod's arguments. Changing
                          them ends the departure.
                        type: string
                    required:
                    - backend
                    - weightType
                    - reason
                    - key
                    type: object
                    x-kubernetes-map-type: atomic
                    description: Set if the backend or the weight type is not what the operator first
                      planned.
                  otherDepartures:
                    items:
                      properties:
                        backend:
                          description: The backend that the pods reported they can run.
                          type: string
                        weightType:
                          description: The weight type that the pods reported they can serve.
                          type: string
                        reason:
                          description: What the operator had planned, and why the pods could not follow
                            that.
                          type: string
                        key:
                          description: A digest of the pool, the plan and the pod's arguments. Changing
                            them ends the departure.
                          type: string
                      required:
                      - backend
                      - weightType
                      - reason
                      - key
                      type: object
                      x-kubernetes-map-type: atomic
                    type: array
                    description: Departures seen on other pools or with other specs. Kept until the service
                      is Ready.
                  contextTokens:
                    type: integer
                    description: The longest prompt and answer together, or the longest input to embed
                      or rerank.
                  kvCacheTokens:
                    type: integer
                    description: The size of a replica's KV cache, in tokens. An estimate where it fills
                      an accelerator.
                  neededBytes:
                    type: integer
                    description: The least memory that the model needs on each accelerator, or in each
                      pod on a CPU.
                  requests:
                    description: What the runtime's container requests.
                    type: object
                    additionalProperties:
                      type: string
                  pool:
                    properties:
                      kind:
                        description: The kind of device.
                        enum:
                        - tpu
                        - gpu
                        - cpu
                        type: string
                      type:
                        type: string
                        description: The device's short name, such as v5e or l4, if it has one.
                      count:
                        description: Accelerators for each replica.
                        type: integer
                      hosts:
                        description: Pods for each replica. Its accelerators are spread evenly over them.
                        type: integer
                      topology:
                        type: string
                        description: The shape of the TPU slice.
                      fraction:
                        enum:
                        - slice
                        - share
                        type: string
                        description: Set for a MIG slice of a GPU, or a share of one.
                      resource:
                        type: string
                        description: The name under which pods request the devices.
                      deviceMemoryBytes:
                        type: integer
                        description: Each device's memory.
                      labels:
                        description: The node labels that identify these devices.
                        type: object
                        additionalProperties:
                          type: string
                      absentLabels:
                        description: Labels that the nodes must not have.
                        items:
                          type: string
                        type: array
                      matchType:
                        description: Whether any platform's label for the type matches, so that a node
                          can be provisioned.
                        type: boolean
                      requirements:
                        items:
                          properties:
                            key:
                              description: A node label.
                              type: string
                            operator:
                              description: How the label is compared with the values, as in a node affinity.
                              enum:
                              - In
                              - Gt
                              type: string
                            values:
                              description: The values to compare it with.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          - values
                          type: object
                          x-kubernetes-map-type: atomic
                        type: array
                        description: This platform's own terms for the type. With them, no other platform's
                          are used.
                      nodeSelector:
                        description: The nodeSelector of the hardware option.
                        type: object
                        additionalProperties:
                          type: string
                      millicores:
                        type: integer
                        description: The CPU request of a pod that has no accelerator, in millicores.
                      countsDisk:
                        description: Whether the nodes let pods request ephemeral storage.
                        type: boolean
                      requestsImage:
                        type: boolean
                        description: Whether the disk request includes the image, so that an autoscaler
                          leaves room for it.
                      platform:
                        type: string
                        description: Whose scheduling rules the pods follow, such as gke. Not set by earlier
                          releases.
                      architecture:
                        type: string
                        description: The processor that the nodes must have, with Linux. Not set by earlier
                          releases.
                      contexts:
                        type: integer
                        description: How many full contexts the KV cache must hold, if not the usual four.
                    required:
                    - kind
                    type: object
                    x-kubernetes-map-type: atomic
                    description: The nodes and devices that were chosen.
                  passedOver:
                    description: What was not chosen, and why.
                    items:
                      properties:
                        option:
                          description: A hardware option, or devices that it allows.
                          type: string
                        reason:
                          description: Why the model is not there.
                          type: string
                      required:
                      - option
                      - reason
                      type: object
                      x-kubernetes-map-type: atomic
                    type: array
                  waiting:
                    description: Whether the pool is full. If so, the service moves as soon as another
                      pool has room.
                    type: boolean
                  givenUp:
                    description: Pools on which the pods stayed unschedulable.
                    items:
                      properties:
                        pool:
                          description: A digest of the pool.
                          type: string
                        nodes:
                          description: A digest of the pool's nodes that seemed to have room. It is retried
                            when they change.
                          type: string
                        time:
                          description: When the pool was given up. It is also retried an hour after this.
                          format: date-time
                          type: string
                      required:
                      - pool
                      - nodes
                      - time
                      type: object
                      x-kubernetes-map-type: atomic
                    type: array
                  basis:
                    description: A digest of the spec fields and model facts that the placement depends
                      on.
                    type: string
                  replace:
                    description: A digest of the arriero.dev/replace annotation when this placement was
                      made.
                    type: string
                type: object
                x-kubernetes-map-type: atomic
                description: Where the model runs, and why there.
              replicas:
                type: integer
                description: How many replicas exist. A replica is one pod, or a group of them.
              readyReplicas:
                type: integer
                description: How many replicas serve requests, of this spec or an earlier one.
              replicaSummary:
                type: string
                description: 'For people: how many replicas serve, of how many are wanted, such as "1/2".'
              wantedGroups:
                type: integer
                description: Under autoscaling, how many replicas the gateway asks for, if they span hosts.
              selector:
                type: string
                description: A label selector for one pod of each replica, for autoscalers.
            type: object
            default:
              observedGeneration: -1
        x-kubernetes-validations:
        - rule: '!has(self.spec.model.adapters) || has(self.spec.model.servedName) || self.spec.model.adapters.all(adapter,
            adapter.name != self.metadata.name)'
          message: rename the adapter that has the name under which the model itself is served
          fieldPath: .spec.model.adapters
