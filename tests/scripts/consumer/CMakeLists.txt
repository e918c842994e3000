# A separate project, built against an installation.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)
find_package(shardpress 0.1 REQUIRED)
add_executable(consumer consumer.cpp)
target_link_libraries(consumer PRIVATE shardpress::shardpress)
