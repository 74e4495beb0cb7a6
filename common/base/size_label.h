/* A number of bytes, for people to read. */
#ifndef COMMON_BASE_SIZE_LABEL_H
#define COMMON_BASE_SIZE_LABEL_H

typedef struct size_label {
    char text[24];
} size_label;

/* In decimal units, such as "269.0 MB". */
size_label size_label_of(double bytes);

#endif
