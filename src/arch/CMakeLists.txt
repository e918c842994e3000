shardpress_layer(arch
  SOURCES architecture.cpp deepseek.cpp ernie.cpp fused_experts.cpp glm.cpp gpt2.cpp inventory.cpp
          llama.cpp mixture.cpp rotary.cpp tensor_names.cpp tensor_parallel.cpp
          unusual_tensors.cpp
  USES device)
