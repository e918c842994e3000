shardpress_test(run block_steps_test.cpp job_test.cpp)
