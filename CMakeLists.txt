cmake_minimum_required(VERSION 3.22)
project(weightsync VERSION 0.1.0 LANGUAGES C)

option(WEIGHTSYNC_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(WEIGHTSYNC_WERROR "Treat compiler warnings as errors" OFF)
set(WEIGHTSYNC_CUDA AUTO CACHE STRING "Build the CUDA parts: AUTO, ON or OFF")
set(WEIGHTSYNC_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Library.cmake)

weightsync_sources(sources cli)
add_executable(weightsync ${sources})
target_link_libraries(weightsync PRIVATE weightsync_internal)

if(SKBUILD)
  add_subdirectory(python)
  return()
endif()

include(cmake/Install.cmake)
if(WEIGHTSYNC_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(bench)
  add_subdirectory(python)
endif()
