add_executable(emulated_test kernel_test.cu library_test.cpp memory_test.cu runtime_test.cu
                             stream_test.cpp)
target_link_libraries(emulated_test PRIVATE GTest::gmock GTest::gtest_main)
shardpress_unity(emulated_test)
add_executable(nccl_probe nccl_probe.cpp)
target_link_libraries(nccl_probe PRIVATE MPI::MPI_CXX)
foreach(program emulated_test nccl_probe)
  target_link_libraries(${program} PRIVATE shardpress_options)
  target_compile_options(${program} PRIVATE -O0)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  shardpress_emulate(${program})
endforeach()
add_test(NAME emulated_runtime COMMAND emulated_test)

# nccl_test(NAME RANKS SCENARIO EXPECTED_OUTPUT [VARIABLE=VALUE...]). With 0 ranks, there is no MPI.
function(nccl_test name ranks scenario expected)
  if(ranks GREATER 0)
    set(launcher ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks})
  endif()
  add_test(NAME emulated_nccl_${name} COMMAND ${launcher} $<TARGET_FILE:nccl_probe> ${scenario})
  set(environment OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
                  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1
                  OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
                  OMPI_MCA_odls_base_sigkill_timeout=0 ${ARGN})
  set_tests_properties(emulated_nccl_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${expected}"
                       ENVIRONMENT "${environment}" TIMEOUT 120)
endfunction()

set(mismatch "emulation fault: mismatched collectives")
nccl_test(alone 0 correct "every rank is right")
nccl_test(three_ranks 3 correct "every rank is right")
nccl_test(random_schedule 2 correct "every rank is right" EMULATION_SCHEDULE=random:1)
# CTest ignores the exit code of a test whose output is matched.
set_tests_properties(emulated_nccl_alone emulated_nccl_three_ranks emulated_nccl_random_schedule
                     PROPERTIES FAIL_REGULAR_EXPRESSION "emulation fault|Signal|status [0-9]")
nccl_test(mismatched_kind 2 kind "${mismatch}.* an all-reduce")
nccl_test(mismatched_count 2 count "${mismatch}.* of 2 values")
nccl_test(mismatched_type 2 type "${mismatch}.* of type 8")
nccl_test(missing_peer 2 missing "emulation fault: NCCL would hang.* rank 1 to match" EMULATION_TIMEOUT=1)
nccl_test(overwritten_source 2 overwrite "emulation fault: a buffer was overwritten")
nccl_test(shared_gpu 2 shared "refused: invalid usage.*Duplicate GPU")
nccl_test(asynchronous_error 0 watchdog "aborted after: remote process exited" EMULATION_NCCL_FAULT=0:2)
