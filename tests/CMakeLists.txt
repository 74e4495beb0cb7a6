# Each test_*.c is one Check program, named after its path: common/base/test_text.c becomes
# tests/common_base_text. Other C files here are helpers that any of them may use.
pkg_check_modules(CHECK REQUIRED IMPORTED_TARGET check)

weightsync_sources(helpers tests)
list(FILTER helpers EXCLUDE REGEX "/tests/(package|python|cli|fuzz)/")
set(programs ${helpers})
list(FILTER programs INCLUDE REGEX "/test_[^/]*$")
list(FILTER helpers EXCLUDE REGEX "/test_[^/]*$")

add_library(weightsync_test_support STATIC ${helpers})
target_link_libraries(weightsync_test_support PUBLIC weightsync_internal PkgConfig::CHECK)
target_compile_definitions(weightsync_test_support PUBLIC
                           SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                           PROGRAM_PATH="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/weightsync"
                           EXAMPLES_DIR="${PROJECT_BINARY_DIR}/examples")

foreach(source ${programs})
  file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR} ${source})
  string(REGEX REPLACE "test_([^/]*)\\.cu?$" "\\1" name ${name})
  string(REPLACE "/" "_" name ${name})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE weightsync_test_support)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endforeach()

# These sleep for most of a minute, so they start first.
set_tests_properties(end_to_end_faults_peers end_to_end_nccl_faults end_to_end_updates_snapshots
                     producer_ranks_rank_group PROPERTIES COST 100)

target_link_options(end_to_end_faults_allocations PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
target_link_options(end_to_end_updates_many_tensors PRIVATE LINKER:--wrap=message_encode)
target_link_options(end_to_end_updates_linear_work PRIVATE LINKER:--wrap=manifest_find,--wrap=region_contains)
target_link_options(end_to_end_rdma_choice PRIVATE LINKER:--wrap=identity_of_host)
target_link_options(end_to_end_nccl_fallback PRIVATE LINKER:--wrap=identity_of_host)
target_link_options(end_to_end_doctor_cards PRIVATE LINKER:--wrap=setenv)
target_link_libraries(end_to_end_doctor_cards PRIVATE weightsync_commands)
target_link_options(common_tensor_name_filter PRIVATE LINKER:--wrap=fnmatch)
if(WEIGHTSYNC_HAS_CUDA)
  # Older toolkits call the driver's entry point by another name.
  target_link_options(common_device_loading_cuda PRIVATE
                      LINKER:--wrap=cudaGetDeviceCount,--wrap=copy_load_on_cuda
                      LINKER:--wrap=cudaGetDriverEntryPointByVersion,--wrap=cudaGetDriverEntryPoint
                      LINKER:--defsym=__wrap_cudaGetDriverEntryPoint=__wrap_cudaGetDriverEntryPointByVersion)
endif()

set(ucx_headers ${PROJECT_SOURCE_DIR}/.ucx/wheel/libucx/include)
if(EXISTS ${ucx_headers})
  target_include_directories(common_transport_ucx_abi SYSTEM PRIVATE ${ucx_headers})
endif()

add_subdirectory(fuzz)
