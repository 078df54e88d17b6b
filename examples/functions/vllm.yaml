# A language model on vLLM. Callers send "model": "qwen" to the gateway's /v1.
apiVersion: moorage.dev/v1alpha1
kind: Function
metadata:
  name: chat
spec:
  image: vllm/vllm-openai:v0.33.0
  args: [--model, /config/models/qwen, --served-model-name, qwen, --enable-prompt-tokens-details]
  resources: {nvidia.com/gpu: 1}
  health: {path: /health}
  downloads:
    models:
    - {name: qwen, uri: "hf://Qwen/Qwen2.5-7B-Instruct"}
  llm:
    models: [qwen]
  scale: {min: 0, max: 4, idleTimeout: 30m, scaleDownDelay: 5m}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
    spec:
      tolerations:
      - {key: nvidia.com/gpu, operator: Exists}
