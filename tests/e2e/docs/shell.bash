# Runs before a guide's shell blocks, on a PATH with only a few file tools, so that nothing reaches a cloud.
set -euo pipefail

# The guides' other programs do nothing.
cargo() { :; }
curl() { :; }
docker() { :; }
gcloud() { :; }
kubectl() { :; }
llama-quantize() { :; }
llama-server() { :; }
ollama() { :; }
pip() { :; }
scripts/gpu-check() { :; }
scripts/install-pjrt() { :; }
vllm() { :; }

# Runs only the `./ft ...` that the script would start on each host.
scripts/tpu-vm() {
    while (($#)) && [[ $1 != ./ft ]]; do shift; done
    if (($#)); then ft "${@:2}"; fi
}

# Training is shortened by the settings in $SHORTEN. A run on a cluster or in a bucket is a dry run.
# A server is stopped as soon as it listens.
# shellcheck disable=SC2086 # The variables hold several arguments.
ft() {
    echo "+ ft $*" >&2
    case $* in
        doctor | jobs\ * | push\ *) "$FT" "$@" --help >/dev/null ;;
        *://*) "$FT" "$@" $DRY_RUN ;;
        *backend=pjrt* | *my_rewards.*) "$FT" "$@" --dry-run >/dev/null ;;
        train\ * | recipe\ * | dpo\ * | kto\ * | reward\ * | classify\ * | grpo\ *) "$FT" "$@" $SHORTEN ;;
        generate\ runs/reward\ * | *classified.csv) "$FT" "$@" ;;
        generate\ *) "$FT" "$@" --max-new-tokens 4 ;;
        serve\ *) read -r url < <(exec "$FT" "$@" --port 0) && kill $! && echo "$url" ;;
        *) "$FT" "$@" ;;
    esac
}
