"""The environment variables that Slurm and Open MPI set for a job with two ranks."""

BATCH_SCRIPT_VARIABLES = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


def make_srun_variables(rank, job_id=7):
    return BATCH_SCRIPT_VARIABLES | {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "2",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_ID": "0",
        "SLURM_NODEID": "0",
        "SLURM_JOB_ID": str(job_id),
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank),
    }


def make_mpirun_variables(rank, job_id=7):
    return {
        "OMPI_COMM_WORLD_RANK": str(rank),
        "OMPI_COMM_WORLD_SIZE": "2",
        "OMPI_COMM_WORLD_LOCAL_RANK": str(rank),
        "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
        "PMIX_NAMESPACE": str(job_id),
    }
