{{- if ne .Release.Namespace "moorage-system" }}
{{- fail "Moorage lives in moorage-system. Give: --namespace moorage-system --create-namespace" }}
{{- end }}
