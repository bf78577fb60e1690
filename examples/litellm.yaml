# One address for several servers. Run it with:
#   litellm --config examples/litellm.yaml --host 127.0.0.1 --port 8000
# Each name is a server's --served-model-name. Keep the prefix openai/, under which only inference
# is forwarded. Under hosted_vllm/, LiteLLM passes on any route, also those that stop a server.
model_list:
  - model_name: chat
    litellm_params:
      model: openai/chat
      api_base: http://127.0.0.1:8001/v1
      api_key: os.environ/VLLM_API_KEY
  - model_name: code
    litellm_params:
      model: openai/code
      api_base: http://127.0.0.1:8002/v1
      api_key: os.environ/VLLM_API_KEY
  - model_name: math
    litellm_params:
      model: openai/math
      api_base: http://127.0.0.1:8003/v1
      api_key: os.environ/VLLM_API_KEY

router_settings:
  # More than wait_seconds plus the longest answer.
  timeout: 900
  # A server that waits for its turn has not failed.
  num_retries: 0
  disable_cooldowns: true

general_settings:
  # Clients send the same key to the router as they would to a server.
  master_key: os.environ/VLLM_API_KEY
  # Its checks generate text, and would wake every model in turn.
  background_health_checks: false
  cancel_on_disconnect: true
