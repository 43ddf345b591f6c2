cmake_minimum_required(VERSION 3.16)
project(adam_step C)

find_package(opkiln REQUIRED)
add_executable(adam_step main.c)
target_link_libraries(adam_step PRIVATE opkiln::opkiln)
