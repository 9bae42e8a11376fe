// The data path's side of the cgo boundary, and the few calls that cgo cannot make itself.
#ifndef GOISER_SHIM_H
#define GOISER_SHIM_H

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>

// The most completions that one shim_poll returns.
#define SHIM_BATCH 64
// The ID under which every receive is posted. A completion's opcode cannot be trusted to tell a
// receive: irdma's extended queue reports one as a Send.
#define SHIM_RECEIVE UINT64_MAX
// The ID of requests that are signalled for the provider's own sake, and left out of the batch.
#define SHIM_SILENT (UINT64_MAX - 1)

// Names for the union members of a send request, which cgo shows only as bytes.
typedef __typeof__(((struct ibv_send_wr *)0)->wr.rdma) shim_remote;
typedef __typeof__(((struct ibv_send_wr *)0)->bind_mw) shim_bind;

struct shim_send {
	struct ibv_send_wr wr;
	struct ibv_sge sge[2];
};

struct shim_receive {
	struct ibv_recv_wr wr;
	struct ibv_sge sge;
	uint64_t id; // The caller's.
};

// Laid out as verbs.Completion.
struct shim_completion {
	uint64_t id;
	uint64_t time; // Nanoseconds, or ticks with SHIM_DEVICE_CLOCK.
	uint32_t length;
	uint32_t invalidated;
};

enum shim_walk {
	SHIM_WALK_BATCH,  // Start, next..., end.
	SHIM_WALK_SINGLE, // Start and end for each completion.
	SHIM_WALK_LEGACY, // ibv_poll_cq.
};

enum shim_clock { SHIM_NO_CLOCK, SHIM_SOFTWARE_CLOCK, SHIM_DEVICE_CLOCK };

// The head of a queue pair's one allocation. Its receives and send requests follow.
struct shim_queue {
	struct ibv_qp *qp;
	struct ibv_cq *cq; // Extended, unless walk is SHIM_WALK_LEGACY.
	enum shim_walk walk;
	enum shim_clock clock;
	unsigned invalidated_flag; // The completion flag that comes with an invalidated key.
	bool armed, arm_next; // The second asks shim_poll to arm first, which saves a crossing.
	bool type1_windows;
	uint32_t silent; // How many requests with SHIM_SILENT have completed, in error or not.

	// Receives complete in the order of posting, so this ring gives each completion its caller's ID.
	struct shim_receive *receives;
	uint32_t receive_count;
	uint64_t receives_posted, receives_completed;

	// The first failed completion. A flush gives way to a status that says more.
	enum ibv_wc_status status;
	uint32_t vendor_error;
	uint64_t failed_id;

	// One moment on both the device's clock and CLOCK_MONOTONIC.
	uint64_t anchor_ticks, anchor_ns;

	struct shim_completion batch[SHIM_BATCH];
};

// These return zero or an errno.
int shim_post(struct shim_queue *q, struct ibv_recv_wr *receives, struct ibv_send_wr *sends);
int shim_anchor(struct shim_queue *q);
int shim_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr);

// Fills the batch with successful completions. Returns their number, or a negative errno.
int shim_poll(struct shim_queue *q);

// These return the path of a loaded library, or NULL: the context's driver, and libibverbs.
const char *shim_driver_path(struct ibv_context *context);
const char *shim_library_path(void);

struct ibv_mr *shim_reg_mr(struct ibv_pd *pd, uintptr_t address, size_t length, unsigned access);

#endif
