// A library for LD_PRELOAD that makes Soft-RoCE look like an Intel card, driven by irdma: it has only
// type 1 windows, and its extended completion queue calls a receive a Send and hides invalidated keys.
// Its file must be named as that driver's is. The variable STANDIN can ask for one more trait:
//
//	type2      it has type 2 windows too, as the third generation does
//	no-count   it states no number of windows, as mlx4 does not
//	no-reads   it has no RDMA Reads
//	misplace   the data of each long RDMA Write lands one block early
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define VENDOR_INTEL 0x8086
#define BLOCK 512
#define LONG_WRITE (32 << 10)
#define LONG_ACK_TIMEOUT 20

static struct verbs_context rxe; // Soft-RoCE's own functions.
static __thread struct ibv_wc current;

static bool has(const char *trait)
{
	const char *asked = getenv("STANDIN");

	return asked && !strcmp(asked, trait);
}

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *attr, size_t size)
{
	int result = rxe.query_device_ex(context, input, attr, size);

	attr->orig_attr.vendor_id = VENDOR_INTEL;
	if (!has("type2"))
		attr->orig_attr.device_cap_flags &= ~(IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
	if (has("no-count"))
		attr->orig_attr.max_mw = 0;
	if (has("no-reads"))
		attr->orig_attr.max_qp_rd_atom = attr->orig_attr.max_qp_init_rd_atom = 0;
	return result;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	for (struct ibv_send_wr *wr = first; wr && has("misplace"); wr = wr->next) {
		if (wr->opcode == IBV_WR_RDMA_WRITE && wr->num_sge && wr->sg_list->length > LONG_WRITE) {
			wr->sg_list->addr += BLOCK;
			wr->sg_list->length -= BLOCK;
		}
	}
	return rxe.context.ops.post_send(qp, first, bad);
}

// Soft-RoCE reports an invalidated key under the wrong flag, and irdma's ibv_poll_cq does not.
static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *out)
{
	int count = rxe.context.ops.poll_cq(cq, most, out);

	for (int i = 0; i < count; i++)
		if (out[i].wc_flags & IBV_WC_IP_CSUM_OK)
			out[i].wc_flags = IBV_WC_WITH_INV;
	return count;
}

static int next_poll(struct ibv_cq_ex *cq)
{
	if (poll_cq(ibv_cq_ex_to_cq(cq), 1, &current) != 1)
		return ENOENT;
	cq->wr_id = current.wr_id;
	cq->status = current.status;
	return 0;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr) { return next_poll(cq); }
static void end_poll(struct ibv_cq_ex *cq) {}
static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *cq) { return current.opcode == IBV_WC_RECV ? IBV_WC_SEND : current.opcode; }
static uint32_t read_byte_len(struct ibv_cq_ex *cq) { return current.byte_len; }
static uint32_t read_vendor_err(struct ibv_cq_ex *cq) { return current.vendor_err; }
static unsigned read_wc_flags(struct ibv_cq_ex *cq) { return 0; }
static __be32 read_imm_data(struct ibv_cq_ex *cq) { return 0; }

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	struct ibv_cq_ex *cq = rxe.create_cq_ex(context, attr);

	if (cq) {
		cq->start_poll = start_poll;
		cq->next_poll = next_poll;
		cq->end_poll = end_poll;
		cq->read_opcode = read_opcode;
		cq->read_byte_len = read_byte_len;
		cq->read_vendor_err = read_vendor_err;
		cq->read_wc_flags = read_wc_flags;
		cq->read_imm_data = read_imm_data;
	}
	return cq;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	__typeof__(&ibv_open_device) open_device = dlsym(RTLD_NEXT, "ibv_open_device");
	struct ibv_context *context = open_device(device);

	if (context) {
		struct verbs_context *extended = verbs_get_ctx(context);

		rxe = *extended;
		extended->query_device_ex = query_device_ex;
		extended->create_cq_ex = create_cq_ex;
		context->ops.post_send = post_send;
		context->ops.poll_cq = poll_cq;
	}
	return context;
}

// An emulated Soft-RoCE needs the long timeout that package ibv gives it only when it knows it for one.
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	__typeof__(&ibv_modify_qp) modify_qp = dlsym(RTLD_NEXT, "ibv_modify_qp");

	attr->timeout = LONG_ACK_TIMEOUT;
	return modify_qp(qp, attr, mask);
}
