#include "common/collective/gpu/nccl_trust.h"

#include "common/collective/gpu/nccl_variables.h"
#include "common/control/trust.h"

wsync_status nccl_trust_agree(rounds *shared, bool named, bool *stays_on_host, wsync_error *error) {
    const group_call call = {.kind = CALL_PREPARE};
    trust own = trust_of(&shared->link->rendezvous.values);
    uint64_t told[] = {named || own.trusts_network, own.network};
    TRY(rounds_share(shared, &call, told, sizeof told, error));
    bool is_on_one_host = true;
    *stays_on_host = false;
    for (int32_t rank = 0; rank < shared->link->ranks; rank++) {
        memcpy(told, shared->slots[rank], sizeof told);
        *stays_on_host |= told[0] == 0;
        is_on_one_host &= told[1] == own.network;
    }
    if (!*stays_on_host) {
        return WSYNC_OK;
    }
    wsync_error obstacle = WSYNC_ERROR_INIT;
    obstacle.status = is_on_one_host ? nccl_check_can_stay_on_host(&obstacle)
                                     : error_set(&obstacle, WSYNC_ERR_AUTH,
                                                 "the ranks are on several hosts or networks");
    TRY(rounds_agree(shared, &call, &obstacle, error));
    return obstacle.status == WSYNC_OK
               ? WSYNC_OK
               : error_set(error, WSYNC_ERR_SETTINGS,
                           "NCCL does not encrypt (%s); if you trust the network, set security = "
                           "trusted-network on every rank",
                           obstacle.message);
}
