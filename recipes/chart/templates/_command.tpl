{{/* What start.sh runs, as a JSON list. */}}
{{- define "ft.command" -}}
{{- $workload := .Values.workload -}}
{{- $arguments := list -}}
{{- range concat ($workload.defaultArguments | default list) ($workload.arguments | default list) -}}
  {{- $arguments = append $arguments (include "ft.word" .) -}}
{{- end -}}
{{- if .Values.workload_launcher -}}
  {{- concat (list "bash" "/workload/launcher/launch-workload.sh") $arguments | toJson -}}
{{- else -}}
  {{- $command := list "ft" "recipe" $workload.recipe -}}
  {{- if $workload.doctor -}}
    {{- $command = list "ft" "doctor" -}}
  {{- else if .Values.workload_config -}}
    {{- $command = list "ft" "train" -}}
  {{- end -}}
  {{- if .Values.workload_config -}}
    {{- $command = append (append $command "--config") (printf "%s/%s" $workload.configPath $workload.configFile | clean) -}}
  {{- end -}}
  {{- $command = concat $command (list "--nodes" (toString (int .shape.nodes))) -}}
  {{- /* Only CPU pods need --devices: ft uses every accelerator that a pod has. */ -}}
  {{- if not .shape.resource -}}
    {{- $command = concat $command (list "--devices" (toString (int .shape.devices))) -}}
  {{- end -}}
  {{- if not $workload.doctor -}}
    {{- $arguments = concat $arguments (include "ft.output" . | fromJsonArray) -}}
  {{- end -}}
  {{- concat $command $arguments | toJson -}}
{{- end -}}
{{- end -}}

{{/* Fails if output_dir would be lost with the pod. Returns a JSON list of arguments: a default output_dir if none is set. */}}
{{- define "ft.output" -}}
{{- $folder := get (.Values.workload_config | default "" | trimPrefix "\ufeff" | fromYaml) "output_dir" | default "" | toString -}}
{{- $previous := "" -}}
{{- range concat (.Values.workload.defaultArguments | default list) (.Values.workload.arguments | default list) | toStrings -}}
  {{- if regexMatch "^--output[_-]dir$" $previous -}}
    {{- $folder = . -}}
  {{- else if regexMatch "^(--)?output[_-]dir=" . -}}
    {{- $folder = (splitn "=" 2 .)._1 -}}
  {{- end -}}
  {{- $previous = . -}}
{{- end -}}

{{- $lasts := regexMatch "^(?i)(gs|s3)://" $folder -}}
{{- $mounts := include "ft.storage" . | fromJsonArray -}}
{{- range $mounts -}}
  {{- $lasts = or $lasts (hasPrefix (printf "%s/" (clean .mountPath)) (printf "%s/" (clean $folder))) -}}
{{- end -}}
{{- if $lasts -}}
  []
{{- else if and $mounts (not $folder) -}}
  {{- printf "output_dir=%s/%s" (clean (first $mounts).mountPath) .Release.Name | list | toJson -}}
{{- else -}}
  {{- fail "the job has nowhere durable to write: set output_dir to gs://BUCKET/FOLDER, to s3://BUCKET/FOLDER, or to a folder under one of volumes.gcsMounts or volumes.pvcMounts" -}}
{{- end -}}
{{- end -}}

{{/* The container's variables, as a JSON mapping from each name to its entry. The user's override the chart's. */}}
{{- define "ft.variables" -}}
{{- $shape := .shape -}}
{{- $first := printf "%s-workload-0-0.%s" .Release.Name .Release.Name -}}
{{- $values := dict
  "MASTER_ADDR" $first
  "MASTER_PORT" 6002
  "NNODES" $shape.nodes
  "FT_NODES_PER_JOB" $shape.hosts
-}}
{{- $fields := dict
  "JOB_COMPLETION_INDEX" "metadata.annotations['batch.kubernetes.io/job-completion-index']"
  "FT_JOB_INDEX" "metadata.labels['jobset.sigs.k8s.io/job-index']"
  "JOBSET_UID" "metadata.labels['jobset.sigs.k8s.io/jobset-uid']"
-}}
{{- $given := .Values.workload.envs | default list -}}
{{- if .Values.workload_files -}}
  {{- $_ := set $values "WORKLOAD_FILES" "/workload/launcher/files.tar.gz" -}}
{{- end -}}
{{- if eq $shape.resource "nvidia.com/gpu" -}}
  {{- $_ := set $values "GPUS_PER_NODE" $shape.devices -}}
  {{- $_ = set $values "WORLD_SIZE" (mul $shape.nodes $shape.devices) -}}
  {{- $given = concat (.Values.network.ncclSettings | default list) $given -}}
{{- end -}}
{{- with $shape.gibTuner -}}
  {{- $_ := set $values "NCCL_INIT_SCRIPT" "/usr/local/gib/scripts/set_nccl_env.sh" -}}
  {{- $_ = set $values "NCCL_PLUGIN_PATH" "/usr/local/gib/lib64" -}}
  {{- $_ = set $values "NCCL_TUNER_CONFIG_PATH" (printf "/usr/local/gib/configs/%s" .) -}}
  {{- $_ = set $values "NCCL_SOCKET_IFNAME" "eth0,eth1" -}}
{{- end -}}
{{- if gt (int $shape.slices) 1 -}}
  {{- $_ := set $values "MEGASCALE_NUM_SLICES" $shape.slices -}}
  {{- $_ = set $values "MEGASCALE_COORDINATOR_ADDRESS" $first -}}
  {{- $_ = set $fields "MEGASCALE_SLICE_ID" $fields.FT_JOB_INDEX -}}
{{- end -}}

{{- $entries := dict -}}
{{- range $name, $value := $values -}}
  {{- $_ := set $entries $name (dict "value" $value) -}}
{{- end -}}
{{- range $name, $path := $fields -}}
  {{- $_ := set $entries $name (dict "valueFrom" (dict "fieldRef" (dict "fieldPath" $path))) -}}
{{- end -}}
{{- range $given -}}
  {{- if and (has .name (list "HF_TOKEN" "FT_JOB_SECRET")) .value -}}
    {{- fail (printf "%s would be readable in the manifest: put it in a Secret, and give that as workload.secretName" .name) -}}
  {{- end -}}
  {{- $_ := set $entries .name . -}}
{{- end -}}
{{- range .Values.workload.secretKeys -}}
  {{- $_ := unset $entries . -}}
{{- end -}}
{{- toJson $entries -}}
{{- end -}}
