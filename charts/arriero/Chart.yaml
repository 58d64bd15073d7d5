apiVersion: v2
name: arriero
description: An operator that serves language models from InferenceService resources.
type: application
version: 0.2.0
appVersion: 0.2.0
# The pods' preStop hook uses the sleep action.
kubeVersion: ">=1.30.0-0"
keywords: [llm, inference, operator]
