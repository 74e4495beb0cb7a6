/* A user's program, built against the installed library. */
#include <stdio.h>

#include <weightsync/collective.h>
#include <weightsync/weightsync.h>

/* The library has a function of this name too, which it calls for the error below. */
void error_write(const char *message);
void error_write(const char *message) {
    puts(message);
}

int main(void) {
    wsync_error error = WSYNC_ERROR_INIT;
    wsync_settings *settings = NULL;
    if (wsync_settings_create(WSYNC_ROLE_PRODUCER, &settings, &error) == WSYNC_OK &&
        wsync_settings_set(settings, "slot", "2", &error) == WSYNC_OK) {
        return 1;
    }
    wsync_settings_destroy(settings);
    error_write(error.message);
    return 0;
}
