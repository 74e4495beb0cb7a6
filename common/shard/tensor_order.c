#include "common/shard/tensor_order.h"

#include <stdlib.h>

/* A circular list of tensors, whose head is one past the last. */
typedef struct neighbours {
    uint32_t previous;
    uint32_t next;
} neighbours;

static void insert_before(neighbours *list, uint32_t tensor, uint32_t later) {
    list[tensor] = (neighbours){list[later].previous, later};
    list[list[later].previous].next = tensor;
    list[later].previous = tensor;
}

/* Adds the names that are new in one name list, each just before the next name of that list that is
 * already known, or else at the end. Tied names go to the end, so that they follow their originals.
 * The tensors below `known` are in the list already, and it gives the new such number. */
static uint32_t add_names(neighbours *list, uint32_t head, bool *is_tied,
                          const shard_map_entry *entries, size_t count, uint32_t known) {
    uint32_t added = known;
    uint32_t seen = known;
    for (size_t i = 0; i <= count; i++) {
        uint32_t tensor = i < count ? entries[i].tensor : head;
        if (i < count && tensor == seen) {
            is_tied[seen++] = entries[i].original != NO_TENSOR;
        }
        for (; (tensor < known || i == count) && added < seen; added++) {
            insert_before(list, added, is_tied[added] ? head : tensor);
        }
    }
    return seen;
}

bool tensor_order_find(const shard_map *map, uint32_t *order) {
    uint32_t head = (uint32_t)map->tensors.count;
    neighbours *list = calloc(head + 1, sizeof(*list));
    bool *is_tied = calloc(head + 1, sizeof(*is_tied));
    bool has_memory = list != NULL && is_tied != NULL;
    if (has_memory) {
        list[head] = (neighbours){head, head};
        uint32_t known = 0;
        for (size_t i = 0; i < map->name_list_count; i++) {
            const shard_map_name_list *names = &map->name_lists[i];
            known = add_names(list, head, is_tied, map->entries + names->first_entry,
                              names->entry_count, known);
        }
        for (uint32_t tensor = list[head].next; tensor != head; tensor = list[tensor].next) {
            *order++ = tensor;
        }
    }
    free(list);
    free(is_tied);
    return has_memory;
}
