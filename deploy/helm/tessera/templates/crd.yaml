{{- /* Templates, since Helm never upgrades what is in crds/. They outlive the release, and their objects with them. */}}
{{- range list "gpunodes" "gpubudgets" }}
{{- $crd := $.Files.Get (printf "files/%s.json" .) | fromJson }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
---
{{ toYaml $crd }}
{{- end }}
