shardpress_layer(selftest
  SOURCES activation_checks.cpp bits.cpp dealing_checks.cpp expert_checks.cpp gptq_checks.cpp
          job_checks.cpp library_checks.cpp matrix_checks.cpp noise.cpp packing_checks.cpp
          plain_numbers.cpp pruning_checks.cpp rates.cpp rounding_checks.cpp scratch_folder.cpp
          selftest.cpp solver_checks.cpp statistics_checks.cpp table.cpp tiny_model.cpp
          transfer_checks.cpp trial.cpp
  USES job)
# The references need little speed, and there is much of them to compile.
target_compile_options(shardpress_selftest PRIVATE -O1)
