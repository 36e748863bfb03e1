cmake_minimum_required(VERSION 3.22)
project(switchglu_example LANGUAGES CXX)

find_package(switchglu 0.1 REQUIRED)

add_executable(run_layer run_layer.cpp)
target_link_libraries(run_layer PRIVATE switchglu::switchglu)
