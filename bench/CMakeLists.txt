# Each source here is one program. One with "mpi" in its name is built only where MPI is installed.
find_package(MPI QUIET COMPONENTS C)

# They also use the stand-in models and the timing of the `weightsync bench` commands.
weightsync_sources(shared bench/support bench/commands cli/trial)
list(FILTER shared INCLUDE REGEX
     "/(support/[^/]*|trial/model[^/]*|(median|local_job|bench_collectives_rank)\\.c)$")
add_library(bench_support STATIC ${shared})
target_link_libraries(bench_support PUBLIC weightsync_internal)
set_target_properties(bench_support PROPERTIES LINKER_LANGUAGE C)

add_custom_target(benchmarks)
file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  set(libraries bench_support)
  if(name MATCHES "mpi")
    if(NOT MPI_C_FOUND)
      continue()
    endif()
    list(APPEND libraries MPI::MPI_C)
  endif()
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE ${libraries})
  add_dependencies(benchmarks bench_${name})
  set_target_properties(bench_${name} PROPERTIES OUTPUT_NAME ${name}
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
endforeach()
