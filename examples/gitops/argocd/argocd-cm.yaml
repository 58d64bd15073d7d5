# Without this health check, Argo CD shows an InferenceService as healthy whatever its status says.
#
#   kubectl patch configmap argocd-cm -n argocd --type merge --patch-file argocd-cm.yaml
data:
  resource.customizations.health.arriero.dev_InferenceService: |
    local status = obj.status
    if status == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "The operator has not seen this spec yet."}
    end
    local healthOf = {Ready = "Healthy", Reconciling = "Progressing", Stalled = "Degraded"}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.status == "True" and healthOf[condition.type] then
        local message = condition.reason .. ": " .. (condition.message or "")
        return {status = healthOf[condition.type], message = message}
      end
    end
    return {status = "Progressing", message = "The operator has not reported yet."}
