{{- /* A template, since Helm never upgrades what is in crds/. It outlives the release, and the GpuNodes with it. */}}
{{- $crd := .Files.Get "files/gpunodes.json" | fromJson }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{ toYaml $crd }}
