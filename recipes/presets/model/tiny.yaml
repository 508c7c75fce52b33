# Two layers of width 64, in the family already chosen: what --debug trains.
global_parameter_scale: null
config_overrides:
  vocab_size: 512
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 16
