cmake_minimum_required(VERSION 3.22)
project(weightsync VERSION 0.1.0 LANGUAGES C)

option(WEIGHTSYNC_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(WEIGHTSYNC_WERROR "Treat compiler warnings as errors" OFF)
# A variable reaches make and pip alike, so that environment.yml can set it for both.
set(ini_default ON)
if("$ENV{WEIGHTSYNC_INI}" STREQUAL "OFF")
  set(ini_default OFF)
endif()
option(WEIGHTSYNC_INI "Read INI settings files, which needs inih" ${ini_default})
set(WEIGHTSYNC_CUDA AUTO CACHE STRING "Build the CUDA parts: AUTO, ON or OFF")
set(WEIGHTSYNC_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Library.cmake)

weightsync_sources(sources cli bench/commands)
list(FILTER sources EXCLUDE REGEX "/cli/main\\.c$")
# Apart from main, so that a test can run a command on fake GPUs.
add_library(weightsync_commands OBJECT ${sources})
target_link_libraries(weightsync_commands PUBLIC weightsync_internal)
add_executable(weightsync cli/main.c)
target_link_libraries(weightsync PRIVATE weightsync_commands)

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
