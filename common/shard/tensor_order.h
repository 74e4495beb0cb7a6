/* One order for the tensors of ranks that list different names, as expert parallelism makes them.
 *
 * Consumers read tensors in this order. A rank that gives its tensors one at a time must keep a
 * copy of each that it gives earlier than it is read, so the order follows every rank's own list.
 */
#ifndef COMMON_SHARD_TENSOR_ORDER_H
#define COMMON_SHARD_TENSOR_ORDER_H

#include "common/shard/shard_map_tables.h"

/* Sets order[i] to the tensor that comes at place i. The map's tensors must be numbered as they
 * first appear. False if memory runs out. */
bool tensor_order_find(const shard_map *map, uint32_t *order);

#endif
