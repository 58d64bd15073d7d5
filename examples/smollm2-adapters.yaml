# LoRA adapters on one base. Put your own in the list: editing it restarts no pod.
apiVersion: arriero.dev/v1alpha1
kind: InferenceService
metadata:
  name: smollm2-tuned
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    adapters:
      - name: sql
        source: hf://your-org/smollm2-sql-lora
        revision: v2
      - name: support
        source: s3://your-bucket/adapters/support
  limits:
    maxTotalLoraRank: 64  # Room for four adapters of rank 16.
