"""The modules that Tunix 0.1.9 has moved. It keeps their 0.1.8 names only as deprecated aliases."""

try:
    from tunix.rl.algo import function_registry
    from tunix.rl.common import train_common as common
    from tunix.rl.rollout.trajectory_collect_engine import TrajectoryCollectEngine
except ImportError:
    from tunix.rl import common, function_registry
    from tunix.rl.agentic.trajectory.trajectory_collect_engine import TrajectoryCollectEngine

__all__ = ["TrajectoryCollectEngine", "common", "function_registry"]
