shardpress_test(job block_steps_test.cpp job_test.cpp)
