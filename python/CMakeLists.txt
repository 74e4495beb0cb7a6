# The extension. pip installs it with the program. Any other build lays the package out in `site`,
# for use with PYTHONPATH, if Python's headers are there.
if(SKBUILD)
  set(need REQUIRED)
else()
  set(need QUIET)
endif()
find_package(Python 3.10 ${need} COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  return()
endif()

weightsync_sources(sources python/extension)
Python_add_library(weightsync_python MODULE ${sources})
target_link_libraries(weightsync_python PRIVATE weightsync_internal)
# Only the entry point is exported, so our CUDA runtime never meets PyTorch's.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/extension/exports.map)
target_link_options(weightsync_python PRIVATE LINKER:--version-script=${exports})
set_target_properties(weightsync_python PROPERTIES OUTPUT_NAME _native SUFFIX .abi3.so
                      LINK_DEPENDS ${exports} LINKER_LANGUAGE C)

if(SKBUILD)
  add_dependencies(weightsync_python weightsync)
  install(TARGETS weightsync_python DESTINATION weightsync COMPONENT python)
  install(TARGETS weightsync DESTINATION weightsync/bin COMPONENT python)
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/site/weightsync)
set_target_properties(weightsync_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/bin)
file(CREATE_LINK ../../../bin/weightsync ${package}/bin/weightsync SYMBOLIC)
file(GLOB modules CONFIGURE_DEPENDS weightsync/*)
list(FILTER modules EXCLUDE REGEX "/__pycache__$")
foreach(module ${modules})
  get_filename_component(name ${module} NAME)
  file(CREATE_LINK ${module} ${package}/${name} SYMBOLIC)
endforeach()
