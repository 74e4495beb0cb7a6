# The sources of some folders. A file whose name or folder has "cuda" in it is compiled only with
# the toolkit, and one with "no_cuda" only without.
function(weightsync_sources result)
  set(patterns)
  foreach(folder ${ARGN})
    list(APPEND patterns ${PROJECT_SOURCE_DIR}/${folder}/*.c ${PROJECT_SOURCE_DIR}/${folder}/*.cu)
  endforeach()
  file(GLOB_RECURSE found CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${patterns})
  if(WEIGHTSYNC_HAS_CUDA)
    list(FILTER found EXCLUDE REGEX "no_cuda")
  else()
    set(stand_ins ${found})
    list(FILTER stand_ins INCLUDE REGEX "no_cuda")
    list(FILTER found EXCLUDE REGEX "cuda")
    list(APPEND found ${stand_ins})
  endif()
  list(TRANSFORM found PREPEND ${PROJECT_SOURCE_DIR}/)
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Everything, with internal names visible: for the program and the tests.
weightsync_sources(sources kernels common producer consumer)
add_library(weightsync_internal STATIC ${sources})
target_link_libraries(weightsync_internal PUBLIC weightsync_dependencies)
set_source_files_properties(common/base/version.c PROPERTIES
                            COMPILE_DEFINITIONS WSYNC_RELEASE="${PROJECT_VERSION}")
