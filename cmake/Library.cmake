# The sources of some folders. A file whose name or folder has "cuda" in it, or that ends in .cu, is
# compiled only with the toolkit, and one with "no_cuda" only without.
function(weightsync_sources result)
  set(patterns)
  foreach(folder ${ARGN})
    list(APPEND patterns ${PROJECT_SOURCE_DIR}/${folder}/*.c ${PROJECT_SOURCE_DIR}/${folder}/*.cu)
  endforeach()
  file(GLOB_RECURSE found CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${patterns})
  if(WEIGHTSYNC_HAS_CUDA)
    list(FILTER found EXCLUDE REGEX "no_cuda")
  else()
    set(without_cuda ${found})
    list(FILTER without_cuda INCLUDE REGEX "no_cuda")
    list(FILTER found EXCLUDE REGEX "cuda|\\.cu$")
    list(APPEND found ${without_cuda})
  endif()
  list(TRANSFORM found PREPEND ${PROJECT_SOURCE_DIR}/)
  set(${result} ${found} PARENT_SCOPE)
endfunction()

weightsync_sources(sources kernels common producer consumer relay)
if(WEIGHTSYNC_INI)
  list(FILTER sources EXCLUDE REGEX "/settings_no_ini\\.c$")
else()
  list(FILTER sources EXCLUDE REGEX "/settings_ini\\.c$")
endif()
add_library(weightsync_objects OBJECT ${sources})
target_link_libraries(weightsync_objects PUBLIC weightsync_dependencies)
set_source_files_properties(common/base/version.c PROPERTIES
                            COMPILE_DEFINITIONS WSYNC_RELEASE="${PROJECT_VERSION}")

# Everything, with internal names visible: for the program, the tests and the benchmarks.
# Only it reads and writes checkpoints.
weightsync_sources(checkpoint_sources checkpoint)
add_library(weightsync_internal STATIC ${checkpoint_sources})
target_link_libraries(weightsync_internal PUBLIC weightsync_objects weightsync_dependencies
                                                 PkgConfig::JANSSON)
set_target_properties(weightsync_internal PROPERTIES LINKER_LANGUAGE C)

set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
add_library(weightsync_shared SHARED)
add_library(weightsync::weightsync ALIAS weightsync_shared)
target_link_libraries(weightsync_shared PRIVATE weightsync_objects)
target_link_options(weightsync_shared PRIVATE LINKER:--version-script=${exports})
set_target_properties(weightsync_shared PROPERTIES OUTPUT_NAME weightsync EXPORT_NAME weightsync
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                      LINK_DEPENDS ${exports} LINKER_LANGUAGE C)

# The static library is one object, the CUDA runtime included, in which only wsync_* is global. So
# names such as error_write cannot collide with a program's own, nor the runtime with its copy.
set(whole ${PROJECT_BINARY_DIR}/weightsync.o)
set(runtime)
if(WEIGHTSYNC_HAS_CUDA)
  set(runtime ${CUDART_STATIC})
endif()
add_custom_command(OUTPUT ${whole}
  COMMAND ${CMAKE_LINKER} -r --force-group-allocation -o ${whole}
          $<TARGET_OBJECTS:weightsync_objects> ${runtime}
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=wsync_* ${whole}
  DEPENDS weightsync_objects $<TARGET_OBJECTS:weightsync_objects>
  COMMAND_EXPAND_LISTS VERBATIM)
add_library(weightsync_static STATIC ${whole})
add_library(weightsync::static ALIAS weightsync_static)
set(WEIGHTSYNC_STATIC_FLAGS ${MSGPACK_LDFLAGS} ${LIBRARIES_LDFLAGS} -pthread -ldl -lrt -lm)
target_link_libraries(weightsync_static INTERFACE ${WEIGHTSYNC_STATIC_FLAGS})
set_target_properties(weightsync_static PROPERTIES OUTPUT_NAME weightsync EXPORT_NAME static
                      LINKER_LANGUAGE C)

foreach(library weightsync_shared weightsync_static)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
endforeach()
