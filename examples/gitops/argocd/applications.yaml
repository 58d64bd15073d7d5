# Replace the repository with your copy of this one, and the registry with your own.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: arriero
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/arriero.git
    targetRevision: main
    path: charts/arriero
    helm:
      valuesObject:
        image: {registry: registry.example.com/team}
  destination: {server: https://kubernetes.default.svc, namespace: arriero-system}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: models
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/arriero.git
    targetRevision: main
    path: examples/gitops/kustomize/production
  destination: {server: https://kubernetes.default.svc, namespace: models}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
    # Retries until the chart has installed the CRD.
    retry: {limit: 10}
