# Each C file is one program, built as a user's would be: on the public headers and shared library.
add_custom_target(examples)
weightsync_sources(sources examples)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(example_${name} ${source})
  target_link_libraries(example_${name} PRIVATE weightsync::weightsync)
  add_dependencies(examples example_${name})
  if(name MATCHES "cuda")
    target_link_libraries(example_${name} PRIVATE weightsync_cuda_runtime)
  endif()
  set_target_properties(example_${name} PROPERTIES OUTPUT_NAME ${name}
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
endforeach()
